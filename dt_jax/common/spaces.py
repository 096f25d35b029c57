"""The action and observation spaces.

A is the number of action columns. F is the number of action features, in which each discrete column
is one-hot.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from dt_jax.common.types import ArrayLike

LONG_IDS_HINT = (
    "which cannot represent ids as large as these actions. Number the actions from 0, or write "
    "them as text, such as id40000001."
)
_MAX_SCALAR_INTEGER_RANGE = 64  # of a single integer action that is returned as a scalar


@jax.tree_util.register_static
@dataclass(frozen=True)
class ObservationSpace:
    """A flat vector of size O. A network's input concatenates the last S, oldest first."""

    size: int  # O
    image_shape: tuple[int, ...] = ()  # if the row is one image, whose pixels stay uint8
    image_parts: tuple[tuple[int, tuple[int, ...]], ...] = ()  # or else each one's start and shape
    stack: int = 1  # S; zeros pad the start of an episode
    differences: bool = False  # whether the encoder sees the changes between stacked images

    @property
    def has_images(self) -> bool:
        return bool(self.image_shape or self.image_parts)

    @property
    def stacked_size(self) -> int:
        return self.stack * self.size

    def to_arrays(self) -> dict[str, Any]:
        """Returns the arrays that a checkpoint stores. The config holds `stack`."""
        rows = [(start, *shape, 0)[:4] for start, shape in self.image_parts]
        return {"image_shape": self.image_shape or None, "image_parts": rows or None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "ObservationSpace":
        shape, rows = (np.array(arrays.get(k, ())).tolist() for k in ("image_shape", "image_parts"))
        image_parts = tuple((start, tuple(filter(None, sides))) for start, *sides in rows)
        return cls(len(arrays["observation_mean"]), tuple(shape), image_parts)


class ActionHead(NamedTuple):
    """The action columns that one distribution covers."""

    columns: slice  # of the action, in normalized units
    features: slice  # of its features, and of the outputs that predict it
    choices: int  # 0 if it is continuous


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class ActionSpace:
    """Continuous, discrete if it has a `table`, or mixed if it has `levels`.

    In normalized units a continuous column lies in [-1, 1], and a discrete one holds an index.
    """

    low: np.ndarray  # [A]
    high: np.ndarray  # [A]
    table: np.ndarray | None = None  # [choices, A], if one head picks the whole action
    levels: Sequence[
        np.ndarray
    ] = ()  # each column's discrete values, ascending; empty if continuous
    integer_mask: np.ndarray | None = None  # [A] bool, the continuous columns that are rounded

    @classmethod
    def continuous(cls, size: int) -> "ActionSpace":
        return cls(-np.ones(size), np.ones(size))

    @classmethod
    def discrete(cls, choices: int) -> "ActionSpace":
        return cls(np.zeros(1), np.full(1, choices - 1.0), np.arange(choices)[:, None])

    @classmethod
    def mixed(cls, *counts: int) -> "ActionSpace":
        """Returns a space with `counts` discrete values per column, where 0 is continuous."""
        low, high = np.array([(0, count - 1) if count else (-1, 1) for count in counts], float).T
        return cls(low, high, levels=tuple(map(np.arange, counts)))

    def as_normalized(self) -> "ActionSpace":
        """Returns the space that a method sees, so that other bounds need no recompilation."""
        if self.is_mixed:
            return self.mixed(*self.counts)
        return self.discrete(self.choices) if self.choices else self.continuous(self.size)

    # Properties in normalized units.

    @property
    def choices(self) -> int:
        """The number of discrete actions, or 0 if the space is continuous or mixed."""
        return 0 if self.table is None else len(self.table)

    @property
    def is_mixed(self) -> bool:
        return bool(self.levels)

    @property
    def size(self) -> int:
        return 1 if self.choices else len(self.low)

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        """Each column's number of discrete values, or 0 for a continuous one."""
        return tuple(map(len, self.levels)) or (self.choices,) * self.size

    @functools.cached_property
    def is_discrete(self) -> np.ndarray:
        """A mask of the discrete columns."""
        return np.array(self.counts) > 0

    @property
    def feature_size(self) -> int:
        """F."""
        return sum(count or 1 for count in self.counts)

    @property
    def mask_size(self) -> int:
        """C, the total number of discrete values over all columns."""
        return sum(self.counts)

    @property
    def heads(self) -> list[ActionHead]:
        if not self.is_mixed:
            return [ActionHead(slice(None), slice(None), self.choices)]
        edges = np.cumsum([0, *(count or 1 for count in self.counts)]).tolist()
        return [
            ActionHead(slice(i, i + 1), slice(edges[i], edges[i + 1]), count)
            for i, count in enumerate(self.counts)
        ]

    def to_features(self, actions: ArrayLike) -> ArrayLike:
        """Converts `actions` [..., size] to network inputs [..., F]."""
        heads = [(actions[..., head.columns], head.choices) for head in self.heads]
        features = [one_hot(values, choices) if choices else values for values, choices in heads]
        return actions.__array_namespace__().concat(features, axis=-1)

    def expand_mask(self, action_mask: ArrayLike) -> ArrayLike:
        """Converts `action_mask` [..., C] to [..., F], in which continuous columns are true."""
        is_discrete = np.repeat(self.is_discrete, [count or 1 for count in self.counts])
        return action_mask[..., np.maximum(is_discrete.cumsum() - 1, 0)] | ~is_discrete

    # To and from the user's units.

    @functools.cached_property
    def column_levels(self) -> Sequence[np.ndarray]:
        """The values that each of the A columns may take, and none for a continuous one."""
        if self.table is not None:
            return list(map(np.unique, self.table.T))
        return self.levels or [np.zeros(0)] * len(self.low)

    @property
    def is_integer(self) -> np.ndarray:
        return np.zeros(len(self.low), bool) if self.integer_mask is None else self.integer_mask

    @property
    def is_scalar(self) -> bool:
        """Whether an action is returned as a scalar: a discrete action, or a small integer."""
        return len(self.low) == 1 and bool(self.choices or self._is_small_count)

    @property
    def _is_small_count(self) -> bool:
        return (self.is_integer & (self.high - self.low <= _MAX_SCALAR_INTEGER_RANGE)).tolist() == [
            True
        ]

    @property
    def has_long_ids(self) -> bool:
        """Whether a discrete value has more digits than float32 holds."""
        return any((np.abs(levels) > 2**24).any() for levels in self.column_levels)

    @property
    def dtype(self) -> Any:
        """In the user's units: float32, unless that could not tell the actions apart."""
        if self.table is not None:
            return self.table.dtype
        if self._is_small_count or (self.is_mixed and self._padded_levels.dtype.kind == "i"):
            return np.int64
        span = self.high - self.low
        is_narrow = (span > 0) & (span < 1e-4 * abs(self.low))
        return np.float64 if is_narrow.any() or self.has_long_ids else np.float32

    def normalize(self, actions: ArrayLike) -> ArrayLike:
        """Maps `actions` [..., A] linearly from the bounds to [-1, 1], without clipping."""
        span = self.high - self.low
        return (2 * actions - (self.high + self.low)) / np.where(span > 0, span, 1)

    def encode_nearest(self, actions: ArrayLike) -> ArrayLike:
        """As `encode`, but it can be traced, and an unknown discrete value becomes the nearest."""
        if self.table is not None:
            return abs(actions[..., None, :] - self.table).sum(-1).argmin(-1)[..., None]
        columns = list(
            actions.__array_namespace__().unstack(self.normalize(actions).clip(-1, 1), axis=-1)
        )
        for column, levels in enumerate(self.levels):
            if len(levels):
                indices = abs(actions[..., column, None] - levels).argmin(-1)
                columns[column] = indices.astype(columns[column].dtype)
        return actions.__array_namespace__().stack(columns, axis=-1)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """Normalizes `actions` [N, A], clipping to the bounds. An unknown value becomes -1."""
        if self.table is not None:
            distinct, rows = np.unique(actions, axis=0, return_inverse=True)
            actual_levels, table_levels = (
                np.column_stack(list(map(_find_level_indices, rows_to_match.T, self.column_levels)))
                for rows_to_match in (distinct, self.table)
            )
            matches = (actual_levels[:, None] == table_levels).all(axis=-1)
            return np.where(matches.any(axis=1), matches.argmax(axis=1), -1)[rows.reshape(-1, 1)]
        scaled = np.clip(self.normalize(actions.astype(float)), -1, 1)
        for column, levels in enumerate(self.levels):
            if len(levels):
                scaled[:, column] = _find_level_indices(actions[:, column], levels)
        return scaled

    def decode(self, actions: ArrayLike) -> ArrayLike:
        """Converts normalized `actions` [..., size] to the user's units [..., A]."""
        if self.table is not None:
            table = actions.__array_namespace__().asarray(self.table)
            return table[actions[..., 0].astype(np.int32)]
        values = (actions * (self.high - self.low) + (self.high + self.low)) / 2
        if self.integer_mask is not None:
            values = values * ~self.integer_mask + values.round() * self.integer_mask
        if not self.is_mixed:
            return values
        levels = self._padded_levels
        selected_levels = one_hot(actions[..., None], levels.shape[1]).astype(values.dtype) * levels
        return selected_levels.sum(-1) + values * ~self.is_discrete

    @functools.cached_property
    def _padded_levels(self) -> np.ndarray:
        """[A, max(counts)], as integers if every action is an integer."""
        max_count = max(self.counts)
        rows = np.stack(
            [np.pad(levels.astype(float), (0, max_count - len(levels))) for levels in self.levels]
        )
        return rows.astype(int) if all(self.counts) and not (rows % 1).any() else rows

    def to_arrays(self) -> dict[str, Any]:
        """Returns the arrays that a checkpoint stores."""
        return {
            "action_low": self.low,
            "action_high": self.high,
            "action_values": self.table,
            "action_counts": np.array(self.counts) if self.is_mixed else None,
            "action_levels": self._padded_levels if self.is_mixed else None,
            "whole_actions": self.integer_mask,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "ActionSpace":
        counts = enumerate(arrays.get("action_counts", ()))
        levels = tuple(arrays["action_levels"][column, :count] for column, count in counts)
        bounds = arrays["action_low"], arrays["action_high"]
        return cls(*bounds, arrays.get("action_values"), levels, arrays.get("whole_actions"))

    # It is a static argument of compiled functions, so it is compared by value.

    @functools.cached_property
    def _content(self) -> tuple[Any, ...]:
        return tuple(
            None if array is None else (array.shape, array.dtype.str, array.tobytes())
            for array in self.to_arrays().values()
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActionSpace) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)


def _find_level_indices(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Returns the index of each of `values` [N] in the ascending `levels` [C], or -1.

    A fractional value may have been rounded to float32. An integer is an id, and must match
    exactly.
    """
    levels = levels.astype(float)
    nearest = np.searchsorted((levels[:-1] + levels[1:]) / 2, values)
    tolerances = 1e-7 * np.abs(levels) * (levels % 1 != 0)
    return np.where(np.abs(values - levels[nearest]) <= tolerances[nearest], nearest, -1)


def one_hot(indices: ArrayLike, count: int) -> ArrayLike:
    """From [..., 1] to float32 [..., count]."""
    return (indices == np.arange(count, dtype=np.float32)).astype(np.float32)
