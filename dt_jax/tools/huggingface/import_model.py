"""A Hugging Face `DecisionTransformerModel` as a run directory. PyTorch is not needed."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dt_jax.algorithms.setup import config_checks, factory
from dt_jax.algorithms.setup.task_spec import Task
from dt_jax.checkpoints import storage
from dt_jax.common.errors import UserError, translate_field_errors, translate_parse_errors
from dt_jax.common.normalization import Normalizer
from dt_jax.common.spaces import ActionSpace, ObservationSpace
from dt_jax.config.overrides import to_flat_dict
from dt_jax.envs.env_spec import EnvSpec, inspect_env
from dt_jax.inference import saved_run
from dt_jax.runtime import devices
from dt_jax.tools.huggingface.torch_state_dict import read_state_dict
from dt_jax.tools.huggingface.weight_names import EXPORTED_KEYS, REQUIRED_CONFIG, from_torch_weights
from dt_jax.training.progress import RunProgress

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def import_run(
    source: str, workdir: str, moments: dict[str, Any], changes: dict[str, Any]
) -> dict[str, Any]:
    """Writes the run, and returns its config by key.

    `moments` has `state_mean` and `state_std`, each None if the checkpoint should say.
    """
    devices.configure_jax()
    try:
        config, weights = _read_checkpoint(source)
        with translate_field_errors("the Decision Transformer checkpoint"):
            params = from_torch_weights(weights, config["n_layer"])
            sizes = config["state_dim"], config["act_dim"]
            model = {
                "model.layers": config["n_layer"],
                "model.heads": config["n_head"],
                "model.width": config["hidden_size"],
            }
    except UserError as error:
        raise UserError(f"Cannot import {source}. {error}") from error
    mean, std = (
        _parse_vector(name, value, config | weights, sizes[0]) for name, value in moments.items()
    )
    if (std <= 0).any():
        raise UserError("Every number of state_std must be above 0.")
    fixed = {"name": "imported", "offline.updates": 0, "data.reward_scale": 1000.0}
    stored = {key: config[name] for name, key in EXPORTED_KEYS.items() if name in config}
    settings = config_checks.read_config({}, fixed | stored | changes | model)
    config_checks.check_settings(settings)
    if settings.eval.target_return is None:
        raise UserError("A checkpoint does not say what return to ask for. Add --target_return=R.")

    env_spec = _create_env_spec(settings.env.id, sizes)
    bounds = (
        _parse_vector(name, None, {name: default} | config, sizes[1])
        for name, default in (("action_low", -1), ("action_high", 1))
    )
    spaces = ObservationSpace(sizes[0]), ActionSpace(next(bounds), next(bounds))
    normalizer = Normalizer(*spaces, mean, std, np.array(settings.data.reward_scale))
    longest = len(params["policy"]["timestep"])
    state = jax.eval_shape(
        factory.build_agent(settings, normalizer, longest).init, jax.random.key(0)
    )
    if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, state.params):
        raise UserError(f"The weights in {source} do not have the shapes of the DT paper's model.")
    arrays = {
        "params": jax.tree.map(np.ascontiguousarray, params),
        "optimizers": jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state.optimizers),
        "scaling": normalizer.to_arrays(),
    }
    task = Task(env_spec, None, None, None, longest)
    record = saved_run.describe_run(settings, task, normalizer, settings.eval.target_return)
    record["history"] = dataclasses.asdict(RunProgress(saves=1))
    saved_run.save_new_run(workdir, storage.Checkpoint(arrays, record))
    return to_flat_dict(settings)


def _read_checkpoint(source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    from safetensors.numpy import load_file

    directory = Path(source).expanduser()
    if not directory.is_dir():
        from huggingface_hub import snapshot_download

        try:
            directory = Path(snapshot_download(source, allow_patterns=["config.json", *_WEIGHTS]))
        except Exception as error:  # the hub's client has no one error type
            raise UserError(
                f"It is not a directory, and the hub raised {type(error).__name__}."
            ) from error
    for names in (("config.json",), _WEIGHTS):
        if not any((directory / name).is_file() for name in names):
            raise UserError(f"It has no {' or '.join(names)}, which `save_pretrained` writes.")
    with translate_parse_errors("JSON"):
        config = dict(json.loads((directory / "config.json").read_bytes()))
    for key, value in REQUIRED_CONFIG.items():
        if config.get(key, value) != value:
            raise UserError(f"Its {key} is {config[key]!r}. Only {value!r} is supported.")
    if (inner_width := config.get("n_inner")) not in (None, 4 * config.get("hidden_size", 0)):
        raise UserError(f"Its n_inner is {inner_width!r}. Only 4 * hidden_size is supported.")
    safe, pickled = (directory / name for name in _WEIGHTS)
    with translate_parse_errors("safetensors" if safe.is_file() else "PyTorch"):
        weights = load_file(safe) if safe.is_file() else read_state_dict(pickled)
    return config, {name: values.astype(np.float32) for name, values in weights.items()}


def _parse_vector(name: str, value: str | None, stored: dict[str, Any], size: int) -> np.ndarray:
    if value is None and name not in stored:
        raise UserError(
            f"The checkpoint does not hold its {name}, which is often on its model card. Add "
            f"--{name}=X,X,... or --{name}=FILE.npy. Without normalisation they are 0 and 1."
        )
    try:
        if value is None:
            values = stored[name]
        elif value.endswith(".npy"):
            values = np.load(Path(value).expanduser())
        else:
            values = value.strip(" []").replace(",", " ").split()
        return np.asarray_chkfinite(values, float).ravel() + np.zeros(size)
    except (ValueError, OSError, EOFError) as error:
        raise UserError(f"{name} must be one number or {size} of them: {error}") from error


def _create_env_spec(env_id: str, sizes: tuple[int, int]) -> EnvSpec | None:
    if not env_id:
        return None
    env_spec = inspect_env(env_id)
    is_discrete = bool(env_spec.action_space.is_integer.all())
    if env_spec.sizes != sizes or is_discrete:
        raise UserError(
            f"The model has observations and continuous actions of sizes {sizes}; "
            f"{env_spec.env_id} has {env_spec.sizes}{', with discrete actions' * is_discrete}."
        )
    return env_spec
