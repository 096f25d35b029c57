"""Chooses a run's directory, and validates that a run in it can be resumed."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.algorithms.setup.task_spec import Task
from dt_jax.checkpoints.migrations import get_data_identity, upgrade_config
from dt_jax.checkpoints.run_directory import RunDirectory
from dt_jax.common.agent import Phase
from dt_jax.common.errors import UserError
from dt_jax.common.formatting import quote_path
from dt_jax.config.overrides import override_settings, to_flat_dict
from dt_jax.config.settings import LIMIT_KEYS, OnlineConfig, Settings
from dt_jax.data.outliers import describe_outliers
from dt_jax.inference.saved_run import SavedRun, find_run
from dt_jax.jobs.inputs import JobInputs
from dt_jax.tools.ingest import reward_functions
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.sources import PREFIXES

# These may change between starts. The data is compared by its fingerprint, not by its name.
_MUTABLE_KEYS = (
    "name",
    "scale",
    "init_from",
    "data.source",
    "data.reward",
    "data.columns.",
    "data.episode_length",
    "data.split_every",
    "data.missing",
    "data.na_values",
    "data.mend",
    "data.keep",
    "data.builtin_",
    "data.replay_steps",
    "env.backend",
    "eval.",
    "compute.",
    "offline.",
    "online.env_steps",
    "online.episodes",
)
_DATA_HINT = (
    "To continue on new data, set init_from to this directory (docs/guide.md, Retraining). If the "
    "files are unchanged, name the repairs that the run logged in data.mend (CHANGELOG.md)."
)
_MUTABLE_PREFIXES = tuple(key for key in _MUTABLE_KEYS if key.endswith((".", "_")))


def get_default_directory(settings: Settings, suffix: str = "") -> str:
    """Returns a directory name from the config, scale, data and seed."""
    data = settings.data.source
    if data and data.partition(":")[0] not in PREFIXES:
        data = _format_path_label(data)
    start = f"from-{_format_path_label(settings.init_from)}" if settings.init_from else ""
    task = settings.data.reward.rpartition("/")[2].replace(".py:", "-")
    parts = (settings.name, settings.scale, data, task, start, suffix or f"seed{settings.seed}")
    return "runs/" + "_".join(re.sub(r"[^\w.]+", "-", part) for part in parts if part)


def _format_path_label(path: str) -> str:
    """Two files of one name in different directories get different labels."""
    directory = RunDirectory(path)
    location = path if directory.is_on_hub else str(directory.path)
    return f"{Path(location).stem[:60]}-{hashlib.sha256(location.encode()).hexdigest()[:6]}"


def read_saved_settings(directory: RunDirectory, changes: Mapping[str, Any]) -> Settings:
    """Returns the settings in the `config.json` of `directory`, with `changes`."""
    directory.check_writable()
    try:
        config = json.loads((directory.path / "config.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"{directory.name} holds no config.json, so it has no run to resume. To start one "
            "there, add --config=FILE."
        ) from None
    except ValueError as error:
        raise UserError(f"The config.json in {directory.name} is not JSON: {error}.") from error
    if not isinstance(config, dict):
        raise UserError(f"The config.json in {directory.name} is not a run's config.")
    settings = read_config(upgrade_config(config), changes)
    if settings.data.source.startswith("arrays:"):
        raise UserError(
            f"{directory.name} was given its data in Python. Name a file of it with "
            "--config.data.source=FILE, or call dt_jax.train with its config.json and the data."
        )
    if "data.reward" not in changes:
        reward_functions.check_is_trusted(settings.data.reward)
    # A run that read its data only to find a target would not read it once that is filled in.
    run = find_run(directory) if settings.init_from else None
    if run and settings.eval.target_return == run.target_return:
        return override_settings(settings, {"eval.target_return": run.settings.eval.target_return})
    return settings


def restore_derived_settings(settings: Settings, saved: SavedRun) -> Settings:
    """Returns `settings` with the values that the run's first start derived."""
    if settings.method != saved.method.name:
        return settings
    params = saved.state.params if settings.init_from else None
    current, saved_values = to_flat_dict(settings), to_flat_dict(saved.settings)
    derived: tuple[str, ...] = "offline.updates", "optimizer.decay_updates", "data.memory"
    derived += LIMIT_KEYS if settings.init_from else ()
    keys = [key for key in derived if current[key] is None]
    keys += saved.method.derive(settings, saved.target_return, params, None)
    return override_settings(settings, {key: saved_values[key] for key in keys})


def restore_inputs(settings: Settings, inputs: JobInputs, saved: SavedRun) -> JobInputs:
    """Returns `inputs` with the run's normalizer, and with its target unless another is set."""
    normalizer, target = saved.normalizer, inputs.target_return
    if settings.eval.target_return is saved.settings.eval.target_return is None:
        target = saved.target_return
    elif target != saved.target_return and inputs.task.episodes is not None:
        normalizer = normalizer._replace(reset_period=inputs.normalizer.reset_period)
    # It sizes the timestep embedding, and an earlier release may have derived another.
    task = dataclasses.replace(
        inputs.task, longest_episode=saved.checkpoint.record["longest_episode"]
    )
    return dataclasses.replace(inputs, task=task, normalizer=normalizer, target_return=target)


def check_same_run(
    directory: RunDirectory, saved: SavedRun, settings: Settings, task: Task
) -> None:
    before, current = (to_flat_dict(item) for item in (saved.settings, settings))
    # The run goes on with the scale that it began with, whether that was given or derived.
    before["data.reward_scale"] = float(saved.normalizer.reward_scale)
    current["data.reward_scale"] = current["data.reward_scale"] or before["data.reward_scale"]
    fixed = ["method"] if before["method"] != current["method"] else list(current)
    differences = [
        f"{key}: {before[key]!r} there, {current[key]!r} here"
        for key in fixed
        if not _is_mutable(key) and before[key] != current[key]
    ]
    if bool(before["init_from"]) != bool(current["init_from"]):
        differences.append(
            f"init_from: {before['init_from']!r} there, {current['init_from']!r} here"
        )
    labels = [
        f"{item['source']} (fingerprint {item['fingerprint']})" if item else "none"
        for item in (saved.checkpoint.record["data"], task.data)
    ]
    if get_data_identity(saved.checkpoint.record["data"]) != get_data_identity(task.data):
        differences.append(f"data: {labels[0]} there, {labels[1]} here. {_DATA_HINT}")
    # Outliers are clipped after the fingerprint is taken.
    was_clipped, is_clipped = (
        "outliers" in ReadContext.from_config(item.data).mend for item in (saved.settings, settings)
    )
    if was_clipped and not is_clipped and any(map(describe_outliers, task.datasets)):
        differences.append("data.mend: that run clipped outliers. Add outliers to data.mend")
    _raise_on_differences(directory, differences)


def _is_mutable(key: str) -> bool:
    return key in _MUTABLE_KEYS or key.startswith(_MUTABLE_PREFIXES)


def check_budgets(
    directory: RunDirectory, saved: SavedRun, online: OnlineConfig, phases: tuple[Phase, ...]
) -> None:
    """A budget may grow until a later phase has begun, and never falls below what was spent."""
    history, differences = saved.history, []
    offline = [phase for phase in phases if phase.collection is None]
    for phase in offline:
        update_count, later = history.get_counters(phase).updates, phases[phases.index(phase) + 1 :]
        has_moved_on = history.has_started(later) or (history.env_steps and not later)
        if phase.updates < update_count or (phase.updates > update_count and has_moved_on):
            reason = "fine-tuning has begun" if history.env_steps else "the next phase has begun"
            differences.append(
                f"offline.updates{f', in {phase.name}' * (len(offline) > 1)}: {update_count} made "
                f"there, {phase.updates} here; "
                f"{'they cannot be undone' if phase.updates < update_count else reason}"
            )
    before = saved.settings.online
    for key, spent, saved_limit, limit in (
        ("env_steps", history.env_steps, before.env_steps, online.env_steps),
        ("episodes", history.get_counters(phases[-1]).episodes, before.episodes, online.episodes),
    ):
        # The last round of episodes may have exceeded the budget at that time.
        if limit is not None and limit < min(spent, saved_limit or spent):
            differences.append(f"online.{key}: {spent} collected there, {limit} here")
    _raise_on_differences(directory, differences)


def _raise_on_differences(directory: RunDirectory, differences: list[str]) -> None:
    if differences:
        raise UserError(
            f"{directory.name} holds a different run, so this one needs another --workdir.\n  "
            + "\n  ".join(differences)
            + (
                "\nTo resume that run with its own config: dt-jax "
                f"--workdir={quote_path(directory.name)}"
            )
        )
