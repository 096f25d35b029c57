"""The DQN Replay dataset (Agarwal et al., 2020): a replay buffer's gzipped checkpoints."""

import contextlib
import gzip
import itertools
import math
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dt_jax.common.errors import UserError, translate_parse_errors
from dt_jax.common.progress import ProgressFactory
from dt_jax.data.episodes import Episodes
from dt_jax.data.memory_limit import check_memory_limit

_PARSE_ERRORS = OSError, EOFError, ValueError, zlib.error  # gzip's and NumPy's
_PADDING_ROWS = 3  # that the buffer puts before every episode
_OBSERVATIONS = re.compile(r"\$store\$_observation_ckpt\.(\d+)\.gz")


class _Span(NamedTuple):
    """The rows of one complete episode."""

    checkpoint: int
    start: int
    length: int


def list_replay_checkpoints(directory: Path) -> list[int]:
    matches = (_OBSERVATIONS.fullmatch(path.name) for path in directory.glob("*.gz"))
    return sorted(int(match[1]) for match in matches if match)


def find_replay_directory(path: Path) -> Path | None:
    """Returns the checkpoint directory, given it, a run's directory or a game's (for run 1)."""
    candidates: tuple[Path, ...] = path, path / "replay_logs", path / "1" / "replay_logs"
    if "_ckpt." in path.name:  # any one of its files stands for it too
        candidates = (path.parent,)
    return next((directory for directory in candidates if list_replay_checkpoints(directory)), None)


def get_game_directory(name: str) -> Path:
    return Path(os.environ.get("DQN_REPLAY_DIR") or "~/.dqn_replay").expanduser() / name.title()


def read_dqn_replay(directory: Path, steps: int, start_progress: ProgressFactory) -> Episodes:
    """Samples complete episodes uniformly, until there are `steps` steps or no more episodes.

    The sample is fixed, so that every seed of an experiment has the same data.
    """
    spans = [
        span
        for number in list_replay_checkpoints(directory)
        for span in _find_episode_spans(directory, number)
    ]
    if not spans:
        raise UserError("It holds no complete episode.")
    order = np.random.default_rng(0).permutation(len(spans))
    totals = np.cumsum([spans[index].length for index in order])
    selected = sorted(spans[index] for index in order[: np.searchsorted(totals, steps) + 1])
    with contextlib.closing(
        start_progress("Reading frames", len(selected), "episodes")
    ) as progress:
        observations = _read_rows(directory, "observation", selected, progress.update)
    actions, rewards = (_read_rows(directory, name, selected) for name in ("action", "reward"))
    return Episodes(
        observations.reshape(len(observations), -1),
        actions.reshape(-1, 1).astype(np.float32),
        rewards.astype(np.float32),
        np.array([span.length for span in selected]),
        np.ones(len(selected), bool),
        image_shape=observations.shape[1:],
        notes=(
            f"Took {len(selected):,} of {len(spans):,} complete episodes. Rewards are as logged.",
        ),
    )


def _load_array(path: Path) -> np.ndarray:
    if not path.is_file():
        raise UserError(f"{path.name} is missing.")
    with translate_parse_errors("DQN Replay", *_PARSE_ERRORS), gzip.open(path) as file:
        return np.load(file)


def _find_episode_spans(directory: Path, number: int) -> list[_Span]:
    """Returns the complete episodes. One whose start was overwritten, or that had not ended, is
    not.
    """
    ends = _load_array(directory / f"$store$_terminal_ckpt.{number}.gz")
    added = int(_load_array(directory / f"add_count_ckpt.{number}.gz"))
    last_rows, cursor = np.flatnonzero(ends[:added]), added % len(ends)
    previous = np.r_[-1, last_rows][:-1]
    is_complete = (last_rows < cursor) | (previous >= cursor) | (added <= len(ends))
    is_complete &= (previous >= 0) | (added <= len(ends))
    starts = previous + 1 + _PADDING_ROWS
    return [
        _Span(number, start, last + 1 - start)
        for start, last in zip(
            starts[is_complete].tolist(), last_rows[is_complete].tolist(), strict=True
        )
        if last >= start
    ]


def _read_rows(
    directory: Path,
    name: str,
    spans: list[_Span],
    report_progress: Callable[[int], None] = lambda _: None,
) -> np.ndarray:
    """Decompresses `spans` directly into the result, since a checkpoint's frames need 7 GB."""
    total, filled, done, rows = sum(span.length for span in spans), 0, 0, None
    for number, checkpoint_spans in itertools.groupby(spans, lambda span: span.checkpoint):
        if not (path := directory / f"$store$_{name}_ckpt.{number}.gz").is_file():
            raise UserError(f"{path.name} is missing.")
        with translate_parse_errors("DQN Replay", *_PARSE_ERRORS), gzip.open(path) as file:
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            first, row_bytes = file.tell(), math.prod(shape[1:]) * dtype.itemsize
            if rows is None:
                check_memory_limit(total, total * row_bytes, is_image=True)
                rows = np.empty((total, *shape[1:]), dtype)
            for span in checkpoint_spans:
                file.seek(first + span.start * row_bytes)
                content = np.frombuffer(file.read(span.length * row_bytes), dtype)
                rows[filled : filled + span.length] = content.reshape(span.length, *shape[1:])
                filled, done = filled + span.length, done + 1
                report_progress(done)
    assert rows is not None
    return rows
