"""From one source's name, path or object to its reader."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dt_jax.common.errors import TooLargeError, UserError
from dt_jax.config.columns import ColumnsConfig
from dt_jax.config.settings import DataConfig
from dt_jax.data import disk_format
from dt_jax.data.episodes import Episodes
from dt_jax.runtime.console import ProgressBar
from dt_jax.tools.datagen import builtin
from dt_jax.tools.ingest.parsing import reward_expression
from dt_jax.tools.ingest.parsing.array_groups import split_into_groups
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.pipeline import parse_episodes
from dt_jax.tools.ingest.readers import dqn_replay, file_discovery, minari_datasets, rl_unplugged
from dt_jax.tools.ingest.readers.d4rl import read_d4rl

PREFIXES = ("d4rl", "minari", "builtin", "dqn", "arrays")
_FIXED_LAYOUT_PREFIXES = ("d4rl", "builtin", "dqn")
SIZE_HINT = "Use some of its episodes or columns, or a larger machine."


def get_source_name(source: Any) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def has_fixed_layout(source: Any) -> bool:
    """Whether `source` was parsed by its own specification, or before it was converted."""
    prefix = (get_source_name(source) or "").partition(":")[0]
    return prefix in _FIXED_LAYOUT_PREFIXES or disk_format.is_converted(source)


def split_sources(source: Any, data: DataConfig) -> list[Any]:
    """A list of dicts is one source's episodes or steps, and a path may have a comma in it."""
    if isinstance(source, list | tuple):
        are_sources = any(isinstance(item, str | os.PathLike | Episodes) for item in source)
        are_sources |= bool(source) and _holds_episodes(source[0], ReadContext.from_config(data))
        return list(source) if are_sources else [source]
    if not isinstance(source, str) or file_discovery.is_existing_source(source):
        return [source]
    return [name.strip() for name in source.split(",") if name.strip()] or [source]


def _holds_episodes(item: Any, context: ReadContext) -> bool:
    """A timeout before its last step shows that `item` is no single episode."""
    if not isinstance(item, Mapping) or context.is_ignored("inner_flags") or "episode" in item:
        return False
    timeouts = item.get("timeouts", item.get("truncations"))
    return isinstance(timeouts, np.ndarray) and timeouts.ndim == 1 and 1 in timeouts[:-1]


def read_with_own_keys[Result](
    source: Any, data: DataConfig, read: Callable[[DataConfig], Result]
) -> tuple[Result, UserError | None]:
    """Reads one of several sources, which may lack the reward columns that `data` names.

    Returns:
        The result of `read`, and the error that those columns would have raised.
    """
    if has_fixed_layout(source):
        data = replace(data, columns=ColumnsConfig(), episode_length=None)
    try:
        return read(data), None
    except UserError as error:
        if not reward_expression.is_missing_column_error(error):
            raise
        return read(replace(data, columns=replace(data.columns, rewards="none"))), error


@contextlib.contextmanager
def translate_read_errors(name: str | None, size_hint: str = SIZE_HINT) -> Iterator[None]:
    """Names the source in an error, and adds `size_hint` if it is too large."""
    try:
        yield
    except (UserError, PermissionError, MemoryError) as error:
        cause = TooLargeError() if isinstance(error, MemoryError) else error
        hint = f" {size_hint}" * isinstance(cause, TooLargeError)
        raise UserError(f"Cannot read {name or 'the arrays'}. {cause}{hint}") from error


def parse_source(source: Any, data: DataConfig, context: ReadContext) -> Episodes:
    if isinstance(source, Episodes):
        return source
    if (name := get_source_name(source)) is not None:
        return _parse_named_source(name, data, context)
    if hasattr(source, "iterate_episodes"):
        return minari_datasets.parse_dataset(source, context)
    if hasattr(source, "with_format"):  # a dataset of Hugging Face's
        if isinstance(source, Mapping):
            source = source[file_discovery.get_only_split(list(source))]
        source = source.with_format("arrow")[:]
    if hasattr(source, "__arrow_c_stream__") and not hasattr(source, "iloc"):
        from dt_jax.tools.ingest.readers import tables  # Arrow is slow to import

        return parse_episodes([tables.read_arrow_object(source, context)], context)
    return parse_episodes([split_into_groups(source, context)], context)


def _parse_named_source(source: str, data: DataConfig, context: ReadContext) -> Episodes:
    prefix, _, name = source.partition(":")
    has_keys = data.columns != ColumnsConfig() or data.episode_length
    if prefix in _FIXED_LAYOUT_PREFIXES and has_keys and "all" not in context.keep:
        raise UserError(
            "Its layout is known, so data.columns and data.episode_length have no effect."
        )
    if prefix == "d4rl":
        return read_d4rl(name)
    if prefix == "builtin":
        return builtin.load_builtin_dataset(name, data.builtin_steps, data.builtin_episodes)
    if dataset := minari_datasets.find_dataset(source):
        return minari_datasets.parse_dataset(minari_datasets.open_dataset(dataset)[1], context)
    path = dqn_replay.get_game_directory(name) if prefix == "dqn" else Path(source).expanduser()
    if directory := dqn_replay.find_replay_directory(path):
        return dqn_replay.read_dqn_replay(directory, data.replay_steps, ProgressBar)
    if shards := rl_unplugged.find_shards(path):
        return rl_unplugged.read_shards(shards, data.replay_steps, ProgressBar)
    if prefix == "dqn":
        raise UserError(
            f"{path} holds no Atari data, which is too large to download automatically. Copy RL "
            f"Unplugged's gs://rl_unplugged/atari_episodes_ordered/{path.name}/run_1-* into it, or "
            "the checkpoints of DQN Replay if you have them, or set DQN_REPLAY_DIR."
        )
    return file_discovery.read_path(path, context)
