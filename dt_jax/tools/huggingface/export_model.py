"""A DT as the files of a Hugging Face `DecisionTransformerModel`. PyTorch is not needed."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dt_jax.common.errors import UserError
from dt_jax.common.flatten import list_column_labels
from dt_jax.config.overrides import to_flat_dict
from dt_jax.config.settings import LIMIT_KEYS
from dt_jax.inference.saved_run import SavedRun
from dt_jax.tools.huggingface.weight_names import EXPORTED_KEYS, REQUIRED_CONFIG, to_torch_weights

_MODEL_CARD = Path(__file__).with_name("model_card.md")


def to_hugging_face_files(run: SavedRun) -> dict[str, bytes]:
    """Returns the content of the config, the weights and the model card, by file name."""
    _check_exportable(run)
    model, normalizer = run.settings.transformer, run.normalizer
    assert model is not None
    observation_size, action_size = normalizer.input_size, normalizer.action_space.size
    no_embedding = np.zeros((run.checkpoint.record["longest_episode"], model.width))
    params = {"timestep": no_embedding} | run.state.params["policy"]
    position_count = 3 * max(model.context, model.play_context)
    values = to_flat_dict(run.settings) | {
        "data.reward_scale": float(normalizer.reward_scale),
        "eval.target_return": run.target_return,
    }
    config = REQUIRED_CONFIG | {
        "architectures": ["DecisionTransformerModel"],
        "state_dim": observation_size,
        "act_dim": action_size,
        "hidden_size": model.width,
        "n_layer": model.layers,
        "n_head": model.heads,
        "n_positions": position_count,
        "max_ep_len": len(params["timestep"]),
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), model.dropout),
        **dict.fromkeys(("bos_token_id", "eos_token_id")),
        **{name: values[key] for name, key in EXPORTED_KEYS.items()},
        "state_names": run.schema.list_observation_labels(run.fields, observation_size),
        "state_mean": normalizer.observation_mean.tolist(),
        "state_std": normalizer.observation_std.tolist(),
        "action_names": list_column_labels(run.schema.action_fields, action_size),
        "action_low": normalizer.action_space.low.tolist(),
        "action_high": normalizer.action_space.high.tolist(),
    }
    weights = to_torch_weights(params, model.layers, position_count)
    return {
        "config.json": json.dumps(config, indent=2).encode(),
        "model.safetensors": safetensors.numpy.save(weights, metadata={"format": "pt"}),
        "README.md": _render_model_card(run).encode(),
    }


def _check_exportable(run: SavedRun) -> None:
    normalizer, values = run.normalizer, to_flat_dict(run.settings)
    space = normalizer.action_space
    required_values = {
        "method": "dt",
        "dt.architecture": "gym",
        "data.frame_stack": 1,
        "data.memory": 0,
        "data.achieved_goal": "",
        **dict.fromkeys(LIMIT_KEYS),
        "data.clip_rewards": False,
        "data.delay_rewards": False,
    }
    unsupported = [
        f"{key}={values[key]}"
        for key, value in required_values.items()
        if values.get(key, value) != value
    ]
    unsupported += ["images"] * normalizer.observation_space.has_images
    unsupported += ["Discrete observations"] * (normalizer.discrete_columns is not None)
    unsupported += ["discrete or integer actions"] * bool(space.mask_size or space.is_integer.any())
    if unsupported:
        raise UserError(
            f"Hugging Face's DecisionTransformerModel cannot represent {', '.join(unsupported)}. "
            "Use --format=onnx."
        )


def _render_model_card(run: SavedRun) -> str:
    """The data's source is left out, since a path may be private."""
    record, history = run.checkpoint.record, run.history
    facts: dict[str, Any] = {
        "environment": run.settings.env.id or None,
        "data": record["data"] and {name: record["data"][name] for name in ("episodes", "steps")},
        "updates": history.updates,
        "seed": run.settings.seed,
        "evaluation": history.scores.get(history.get_deployed_phase(run.phases).name),
    }
    # JSON escapes line breaks, so a user's text cannot close the code block.
    return _MODEL_CARD.read_text().replace("$FACTS", json.dumps(facts, indent=2))
