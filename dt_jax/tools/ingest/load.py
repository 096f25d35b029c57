"""Loads one source or several into episodes: parse, align, validate and repair."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.common.formatting import quote_path
from dt_jax.config.overrides import override_settings
from dt_jax.config.settings import DataConfig, Settings
from dt_jax.data import disk_format, outliers, segments
from dt_jax.data.column_names import join_patterns
from dt_jax.data.episodes import Episodes, compute_fingerprint
from dt_jax.runtime import console
from dt_jax.tools.datagen import cold_store
from dt_jax.tools.ingest import alignment, reward_functions, sources
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.reward_functions import Reward
from dt_jax.tools.ingest.reward_model import with_predicted_rewards
from dt_jax.tools.ingest.validation.duplicates import StepHistory
from dt_jax.tools.ingest.validation.joined_data import validate_episodes

_READ_KEYS = ("columns", "episode_length", "split_every", "missing", "na_values", "mend", "keep")
_SIZE_KEYS = ("builtin_steps", "builtin_episodes", "replay_steps")


def load_dataset(
    source: Any,
    *,
    reward: Reward | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    episode_length: int | None = None,
    split_every: int | None = None,
    missing: str = "refuse",
    na_values: str | Sequence[str | float] = "",
    mend: str | Sequence[str] = "",
    keep: str | Sequence[str] = "",
    builtin_steps: int = 100_000,
    builtin_episodes: int | None = None,
    replay_steps: int = 500_000,
) -> Episodes:
    """Loads and validates a dataset.

    Args:
        source: A dataset name, a path, a data frame, a dataset of Minari or Hugging Face, a dict of
            per-step arrays, or a list of episodes or steps. A list of names, paths or `Episodes` is
            several sources.
        reward: Maps observations [N, O], actions [N, A] and next observations [N, O] to rewards
            [N], which replace the logged ones.
        columns: Column names by role, as the `data.columns` config keys, or as lists.
        episode_length: The time limit, for data that does not mark it.
        split_every: The length of the segments to split streams into.
        missing: "refuse" raises an error at an empty cell, and "previous" fills it forward.
        na_values: The texts and numbers that stand for an empty cell.
        mend: The data issues to repair, comma-separated.
        keep: The data issues to ignore, or "all".
        builtin_steps: The size of built-in MuJoCo or Atari data.
        builtin_episodes: The size of a toy task's built-in data.
        replay_steps: The number of steps to take from DQN Replay.

    Returns:
        The episodes, in the user's units, which `len` counts. They have `observations`, `actions`,
        `rewards`, `lengths`, `starts`, `returns`, `terminated`, `steps` and `image_shape`.

    Raises:
        UserError: If the source is missing, corrupt, ambiguous or too large for memory.
    """
    arguments = {key: value for key, value in locals().items() if key in _READ_KEYS + _SIZE_KEYS}
    arguments |= {f"columns.{k}": v for k, v in (arguments.pop("columns") or {}).items()}
    changes = {
        f"data.{key}": join_patterns(value) if isinstance(value, list | tuple) else value
        for key, value in arguments.items()
    }
    data = override_settings(Settings(), changes).data
    episodes = clip_outliers_if_named(read_source(source, data, reward), data)
    for warning in episodes.warnings:
        console.log_warning(f"Warning: {warning}")
    return episodes


def get_read_keys(data: DataConfig) -> dict[str, Any]:
    """Returns the config keys that determine which steps a source gives."""
    return {key: asdict(data)[key] for key in (*_READ_KEYS, *_SIZE_KEYS)}


def clip_outliers_if_named(episodes: Episodes, data: DataConfig) -> Episodes:
    """Applies `data.mend=outliers`. A run does so after it has taken the data's fingerprint."""
    is_named = "outliers" in ReadContext.from_config(data).mend
    return outliers.clip_outliers(episodes) if is_named else episodes


def open_source(source: Any, data: DataConfig, reward: Reward | None = None) -> Episodes:
    """As `read_source`, but a converted directory stays on disk if it has all the rewards."""
    if not disk_format.is_converted(source):
        return read_source(source, data, reward)
    with sources.translate_read_errors(os.fspath(source)):
        episodes, keys = _open_converted(source, data)
        if reward := reward_functions.resolve_reward_function(reward, data.reward):
            if keys["reward"]:
                sample = episodes.in_memory_sample
                rewards = reward_functions.relabel_rewards(sample, reward).rewards
                if np.array_equal(np.asarray(rewards), np.asarray(sample.rewards)):
                    return episodes
            reason = "It was not converted with this --config.data.reward, so it must be in memory"
            episodes = disk_format.load_into_memory(episodes, reason)
            return reward_functions.relabel_rewards(episodes, reward)
        if episodes.labelled is None:
            return episodes
        reason = "Some of its rewards are to be learned, so it must be in memory"
        episodes = disk_format.load_into_memory(episodes, reason)
    return with_predicted_rewards(episodes)


def _open_converted(source: Any, data: DataConfig) -> tuple[Episodes, dict[str, Any]]:
    """Returns its episodes, and the keys that it was converted under, which a config may keep."""
    directory, defaults = Path(source).expanduser(), get_read_keys(DataConfig())
    episodes, keys = disk_format.open_episodes(directory), disk_format.read_description(directory)
    for key in ("columns", "episode_length", "split_every", "na_values"):
        if get_read_keys(data)[key] not in (defaults[key], keys["keys"].get(key)):
            raise UserError(
                f"It was converted under another data.{key}, which cannot change now. Leave that "
                "key out, or convert the source again."
            )
    return episodes, keys["keys"]


def read_source(source: Any, data: DataConfig, reward: Reward | None = None) -> Episodes:
    """Reads one source or several. If only some steps have a reward, the others' are learned."""
    episodes = read_as_logged(source, data, reward)
    return episodes if episodes is source else with_predicted_rewards(episodes)


def read_as_logged(source: Any, data: DataConfig, reward: Reward | None = None) -> Episodes:
    """As `read_source`, but a step that is not `labelled` has a reward of 0."""
    reward = reward_functions.resolve_reward_function(reward, data.reward)
    items, context = sources.split_sources(source, data), ReadContext.from_config(data)
    if len(items) == 1:
        episodes = _read_one_source(items[0], data, ignores_rewards=reward is not None)
        episodes = reward_functions.relabel_rewards(episodes, reward) if reward else episodes
        if isinstance(items[0], Episodes) or sources.has_fixed_layout(items[0]):
            return episodes
        with sources.translate_read_errors(sources.get_source_name(items[0])):
            return validate_episodes(episodes, context, is_joined=False)
    by_name = alignment.align_sources(_read_sources(items, data, context, bool(reward)), context)
    if reward:
        by_name = {name: reward_functions.relabel_rewards(e, reward) for name, e in by_name.items()}
    episodes = alignment.concatenate_sources(by_name)
    episodes = replace(episodes, warnings=(*context.warnings, *episodes.warnings))
    is_parsed = not all(isinstance(item, Episodes) for item in items)
    return validate_episodes(episodes, context, is_joined=True) if is_parsed else episodes


def _read_sources(
    items: list[Any], data: DataConfig, context: ReadContext, ignores_rewards: bool
) -> dict[str, Episodes]:
    """Returns each source by name. The rewards that `data.columns` names need be in only one."""
    by_name, names_by_fingerprint, errors = dict[str, Episodes](), dict[str, str](), []
    history = StepHistory()
    for number, item in enumerate(items, 1):
        name = sources.get_source_name(item) or f"source {number}"
        read = functools.partial(
            _read_one_source, item, ignores_rewards=ignores_rewards, history=history
        )
        episodes, error = sources.read_with_own_keys(item, data, read)
        errors += [error] if error else []
        if original := names_by_fingerprint.get(key := compute_fingerprint(episodes)):
            # A deterministic task repeats single episodes.
            is_specific = len(episodes) > 1 or name == original
            message = f"{name} has the same steps as {original}."
            if context.resolve_issue(Issue("copies", message, is_specific=is_specific)):
                continue
        names_by_fingerprint[key] = name + f" ({number})" * (name in by_name)
        by_name[names_by_fingerprint[key]] = episodes
    if errors and not ignores_rewards and all(e.rewards is None for e in by_name.values()):
        raise errors[-1]
    return by_name


def _read_one_source(source: Any, data: DataConfig, **context_fields: Any) -> Episodes:
    name, hint = sources.get_source_name(source), sources.SIZE_HINT
    if not sources.has_fixed_layout(source):
        command = f"dt-jax convert {quote_path(name or 'FILES')} --out=DIR"
        hint = f"To train on it from disk, run `{command}`, and use DIR as data.source."
    if name == f"builtin:{cold_store.NAME}":
        source, data = cold_store.write_log_files(data), cold_store.with_default_columns(data)
    with sources.translate_read_errors(name, hint):
        if disk_format.is_converted(source):
            episodes = _open_converted(source, data)[0]
            return disk_format.load_into_memory(episodes, "Here it must be in memory")
        context = ReadContext.from_config(data, **context_fields)
        episodes = sources.parse_source(source, data, context)
    return segments.split_streams(episodes, data.split_every) if data.split_every else episodes
