"""The correspondence between our DT and Hugging Face's `DecisionTransformerModel`."""

from collections.abc import Iterator, Mapping

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from dt_jax.common.types import Params

# Hugging Face's defaults, which are the DT paper's model. Ours can be no other.
REQUIRED_CONFIG = {
    "model_type": "decision_transformer",
    "activation_function": "relu",
    "action_tanh": True,
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
# What an export adds to config.json, and the config key that each entry holds.
EXPORTED_KEYS = {
    "reward_scale": "data.reward_scale",
    "target_return": "eval.target_return",
    "context_length": "model.play_context",
    "training_context_length": "model.context",
}
_LINEAR_LAYERS = {
    "return": "embed_return",
    "observation": "embed_state",
    "action": "embed_action",
    "head": "predict_action.0",
}
_BLOCK_LAYERS = {
    "attention_norm": "ln_1",
    "attention/qkv": "attn.c_attn",
    "attention/out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "expand": "mlp.c_fc",
    "contract": "mlp.c_proj",
}


def _iterate_names(layer_count: int) -> Iterator[tuple[str, str, bool]]:
    """Yields each tensor's Flax path, its PyTorch name, and whether one is the other transposed."""
    layers = _LINEAR_LAYERS | {"trunk/input_norm": "embed_ln", "trunk/output_norm": "encoder.ln_f"}
    layers |= {
        f"trunk/block_{index}/{path}": f"encoder.h.{index}.{name}"
        for index in range(layer_count)
        for path, name in _BLOCK_LAYERS.items()
    }
    yield "timestep", "embed_timestep.weight", False
    for path, name in layers.items():
        weight = "scale" if path.endswith("_norm") else "kernel"
        yield f"{path}/{weight}", f"{name}.weight", path in _LINEAR_LAYERS
        yield f"{path}/bias", f"{name}.bias", False


def from_torch_weights(weights: Mapping[str, np.ndarray], layer_count: int) -> Params:
    """Returns our DT's parameters. The state and return heads, which no loss trains,
    are dropped.
    """
    params = {
        path: weights[name].T if is_transposed else weights[name]
        for path, name, is_transposed in _iterate_names(layer_count)
    }
    # Its GPT-2 is told that every token is at position 0, and adds that position's vector.
    params["trunk/input_norm/bias"] = weights["embed_ln.bias"] + weights["encoder.wpe.weight"][0]
    return {"policy": unflatten_dict(params, sep="/")}


def to_torch_weights(
    policy_params: Params, layer_count: int, position_count: int
) -> dict[str, np.ndarray]:
    """Inverts `from_torch_weights`, with zeros for the tensors that our DT does not have."""
    params = flatten_dict(policy_params, sep="/")
    weights = {
        name: params[path].T if is_transposed else params[path]
        for path, name, is_transposed in _iterate_names(layer_count)
    }
    observation_size, width = params["observation/kernel"].shape
    shapes = {
        "encoder.wte.weight": (1, width),
        "encoder.wpe.weight": (position_count, width),
        "predict_state.weight": (observation_size, width),
        "predict_state.bias": (observation_size,),
        "predict_return.weight": (1, width),
        "predict_return.bias": (1,),
    }
    weights |= {name: np.zeros(shape) for name, shape in shapes.items()}
    return {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in weights.items()}
