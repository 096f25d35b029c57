"""A rule's `memory` as a vector, so that a critic can take it as part of the state."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

Memory = dict[Any, Any]  # what a rule keeps from step to step of one episode
_MAX_FEATURE_COUNT, _MAX_SEQUENCE_LENGTH, _MAX_DEPTH, _MAX_Z_SCORE = 64, 16, 4, 5


def _iterate_values(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], float]]:
    """Yields each number by its path. A string is one-hot, and a sequence keeps its last items."""
    children: Any = ()
    if isinstance(value, Real | np.bool_) or (isinstance(value, np.ndarray) and not value.ndim):
        yield path, float(value)
    elif isinstance(value, str):
        yield (*path, value), 1.0
    elif isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, list | tuple | deque | np.ndarray):
        children = enumerate(reversed(list(value)[-_MAX_SEQUENCE_LENGTH:]))
    elif hasattr(value, "__dict__"):
        children = vars(value).items()
    for key, child in children if len(path) < _MAX_DEPTH else ():
        yield from _iterate_values(child, (*path, key))


def encode_memories(memories: Sequence[Memory]) -> np.ndarray:
    """Returns standardized features [N, M]. A value that a memory lacks counts as 0."""
    columns: dict[tuple[Any, ...], np.ndarray] = {}
    for row, memory in enumerate(memories):
        for path, value in _iterate_values(memory, ()):
            if path not in columns and len(columns) < _MAX_FEATURE_COUNT:
                columns[path] = np.zeros(len(memories))
            if path in columns and np.isfinite(value):
                columns[path][row] = value
    features = np.column_stack([np.zeros((len(memories), 0)), *columns.values()])
    z_scores = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-30)
    return z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
