"""Migrates what earlier releases stored to the current format. No other module does."""

import dataclasses
import importlib
import re
import sys
import types
from typing import Any

import numpy as np

from dt_jax.checkpoints.storage import Checkpoint
from dt_jax.common.schema import Schema
from dt_jax.common.types import Params
from dt_jax.common.uncertainty import compute_standard_error
from dt_jax.models.transformer import Transformer, TransformerConfig
from dt_jax.runtime.devices import use_full_precision

# Module paths that release 0.2.0 stored, and their current paths. A pickled policy names its
# classes by them, and a collected Minari dataset its environment's entry point.
_STORED_MODULE_PATHS = {
    "dt_jax.runs": "dt_jax.inference",
    "dt_jax.runs.policy": "dt_jax.inference.policy",
    "dt_jax.runtime.checkpoints": "dt_jax.checkpoints.storage",
    "dt_jax.types": "dt_jax.common.batch",
    "dt_jax.envs.robot_env": "dt_jax.envs.mujoco.gymnasium_env",
    "dt_jax.envs.toys": "dt_jax.envs.toy",
    "dt_jax.envs.toys.host": "dt_jax.envs.toy.gymnasium_env",
}


class _MovedModule(types.ModuleType):
    """Forwards attribute lookups to the module's current path, which it imports on first use."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools such as `inspect` probe every loaded module
            raise AttributeError(name)
        return getattr(importlib.import_module(_STORED_MODULE_PATHS[self.__name__]), name)


def register_stored_module_paths() -> None:
    sys.modules.update({path: _MovedModule(path) for path in _STORED_MODULE_PATHS})


def upgrade_policy_state(state: dict[str, Any] | tuple[Any, ...]) -> dict[str, Any]:
    """Returns a pickled policy's state in the current format. Release 0.2.0 pickled a tuple."""
    if isinstance(state, tuple):
        checkpoint, slot_count, episode_count, pending_targets, actor, observations, *goals = state
        window, returns_to_go, targets, inputs = actor
        state = {
            **checkpoint._asdict(),
            "slot_count": slot_count,
            "episode_count": episode_count,
            "pending_targets": pending_targets,
            "actor": {
                "window": window._asdict(),
                "returns_to_go": returns_to_go,
                "targets": targets,
                "inputs": inputs,
            },
            "observations": observations,
            "goals": dict(goals),
        }
    return state | {"record": upgrade_record(state["record"])}


def upgrade_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    arrays, record = checkpoint
    if record["format_version"] == 1 and record["config"]["method"] == "iql":
        _join_critics(arrays)
    if record["format_version"] == 2 and record["config"]["optimizer"]["kind"] == "lamb":
        average = arrays["optimizers"].get("average", {})
        for params in filter(None, (arrays["params"], average.get("newest"))):
            if "encoder_trunk" in params.get("encoder", ()):
                _move_empty_future_to_biases(params["encoder"], record["config"]["model"])
    return Checkpoint(arrays, upgrade_record(record))


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    schema = dataclasses.asdict(Schema()) | (record.get("schema") or {})
    config = upgrade_config(record["config"])
    # An upgrade must not swap the weights that a program already serves from a directory.
    defaults = {"method_origin": None, "deploys_the_better": False}
    scores = {name: upgrade_evaluation(e) for name, e in record["history"]["scores"].items()}
    history = record["history"] | {"scores": scores}
    return defaults | record | {"schema": schema, "config": config, "history": history}


def upgrade_evaluation(evaluation: dict[str, Any]) -> dict[str, Any]:
    """Releases up to 0.2.0 stored no standard error."""
    error = compute_standard_error(evaluation["return_std"], evaluation["episodes"])
    return {"return_standard_error": error} | evaluation


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """A missing key takes its default, except where that would change a run's data.

    Release 0.1.0 made no checks, and releases up to 0.2.0, which had no `data.na_values`, always
    clipped outliers.
    """
    if not isinstance(config.get("data"), dict):
        return config
    data = {"keep": "all", "mend": ""} | config["data"]
    if "na_values" not in data:
        data |= {"na_values": "", "mend": f"{data['mend']},outliers".lstrip(",")}
    return config | {"data": data}


def upgrade_estimate(estimate: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 estimated no gain, and 0.2.0 no metrics."""
    verdict = "" if estimate["trusted"] else "untrusted"
    defaults = {"gain": None, "gain_interval": None, "verdict": verdict, "baseline": None}
    empty: dict[str, Any] = {"metrics": {}, "travel": {}, "sensitivities": [], "time_series": []}
    return (
        defaults
        | empty
        | estimate
        | {"rules": list(map(upgrade_estimate, estimate.get("rules", ())))}
    )


def get_data_identity(data: dict[str, Any] | None) -> Any:
    """Returns what must be equal for a run to resume on `data`, a record's dataset description.

    Format 1 resized Atari frames differently, so built-in Atari data is identified by its
    statistics.
    """
    if data and re.fullmatch(r"builtin:\w+-scripted", data["source"]):
        return [data[name] for name in ("source", "episodes", "steps", "return_mean")]
    return data and data["fingerprint"]


def _join_critics(arrays: dict[str, Any]) -> None:
    """Format 1 held IQL's critics, and their optimizer's moments, as two separate MLPs."""
    moments = arrays["optimizers"]["model"]["moments"]["critic"]
    for tree, names in ((arrays["params"], ("critic", "target_critic")), (moments, ("mu", "nu"))):
        tree |= {name: _as_twins(**tree[name]) for name in names}


def _move_empty_future_to_biases(encoder: Params, model: dict[str, Any]) -> None:
    """Under LAMB, format 2 encoded an empty future as one step of zeros.

    That step's features are taken off all others, and what the heads made of them is added to their
    biases. Every future then has the latent that it had.
    """
    spec = TransformerConfig(model["layers"], model["heads"], model["width"], dropout=0.0)
    tokens = np.stack([encoder[name]["bias"] for name in ("observation", "action")])[None, None]
    trunk = encoder["encoder_trunk"]
    with use_full_precision():
        empty_features = Transformer(spec, read=1).apply(
            {"params": trunk}, tokens, np.ones((1, 1), bool)
        )
    empty_features = np.ravel(np.asarray(empty_features))
    trunk["output_norm"]["bias"] = trunk["output_norm"]["bias"] - empty_features
    for head in (encoder["mean"], encoder["log_std"]):
        head["bias"] = head["bias"] + empty_features @ head["kernel"]


def _as_twins(first: Params, second: Params) -> Params:
    """The weights of two MLPs with one output, as `TwinQ` names them."""
    names = {"encoder": "encoder", "hidden": "hidden", "head": "value"}
    return {
        f"{names[layer]}_{twin}": weights
        for twin, network in enumerate((first, second))
        for layer, weights in network.items()
    }
