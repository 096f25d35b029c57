"""Validated episodes on the host, in the user's units. Readers and rollouts return these.

N is the number of steps and E the number of episodes.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import InitVar, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.common.flatten import Fields, list_column_labels
from dt_jax.common.schema import Schema
from dt_jax.data.memmap import MappedArray

STEP_FIELDS = ("observations", "actions", "rewards", "labelled", "allowed")
EPISODE_FIELDS = ("lengths", "terminated", "final_observations", "open_ended")
MAX_MAGNITUDE = 1e30  # float32 would soon overflow
_CHUNK_ROWS = 1 << 16
_EXCERPT_BYTES = 2**26


@dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Concatenated episodes. `len` counts them, and indexing returns one.

    For a converted dataset, the per-step arrays are `MappedArray`s.
    """

    observations: np.ndarray  # [N, O], each before its action; an image is flat uint8
    actions: np.ndarray  # [N, A]
    rewards: np.ndarray | None  # [N]
    lengths: np.ndarray  # [E]
    terminated: np.ndarray  # [E] bool, false if the episode was truncated
    final_observations: np.ndarray | None = None  # [E, O], seen after the last action
    env_id: str | None = None  # where they were recorded, if the source says
    fields: Fields = ()  # the observation's parts
    notes: tuple[str, ...] = ()  # informational messages from the reader
    names: InitVar[Sequence[str] | None] = None  # the source's ids [E], for an error message
    image_shape: tuple[int, ...] = ()  # of an observation, if it is an image
    warnings: tuple[str, ...] = ()  # the repairs that the reader made
    schema: Schema = Schema()
    # [E] bool, set only for segments of streams: true where the stream ends, so that the final
    # observation is a copy of the last.
    open_ended: np.ndarray | None = None
    labelled: np.ndarray | None = None  # [N] bool, given only if some rewards were not logged
    allowed: np.ndarray | None = None  # [N, C] bool, the action masks
    stored_fingerprint: str = ""  # of the whole converted dataset
    reference_returns: tuple[float, float] | None = None  # that score 0 and 100 in `env_id`
    env_kwargs: str | None = None  # the recorded arguments of `env_id`, as JSON

    def __post_init__(self, names: Sequence[str] | None) -> None:
        for field in () if self.is_on_disk else (*STEP_FIELDS, "final_observations"):
            values = getattr(self, field)
            if values is None or values.dtype == np.uint8:
                continue
            if -MAX_MAGNITUDE < values.min() <= values.max() < MAX_MAGNITUDE:  # which NaN fails too
                continue
            row, *column = np.argwhere(~(np.abs(values) < MAX_MAGNITUDE))[0]
            episode, step = row, self.lengths[row] if field not in STEP_FIELDS else None
            if step is None:
                episode = np.searchsorted(self.starts, row, side="right") - 1
                step = row - self.starts[episode]
            fields = self.schema.action_fields if field == "actions" else self.fields
            column_labels = list_column_labels(fields, values.size // len(values))
            value = values[(row, *column)]
            description = "NaN or an empty cell" if np.isnan(value) else f"{value:g}"
            episode_name = names[int(episode)] if names else episode
            raise UserError(
                f"{field} hold {description} at episode {episode_name}, step "
                f"{step}{f', in {column_labels[column[0]]}' if column else ''}."
                + f" Numbers must be smaller than {MAX_MAGNITUDE:g}."
                * (not np.isnan(value))
            )

    @property
    def are_segments(self) -> bool:
        """Whether the episodes are segments of streams, which continue after each."""
        return self.open_ended is not None

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self.observations, MappedArray)

    @property
    def in_memory_sample(self) -> "Episodes":
        """All episodes if they are in memory, and otherwise a fixed random subset."""
        return self._random_subset if self.is_on_disk else self

    @cached_property
    def _random_subset(self) -> "Episodes":
        order = np.random.default_rng(0).permutation(len(self))
        max_steps = _EXCERPT_BYTES * self.steps / self.observations.nbytes
        count = max((self.lengths[order].cumsum() <= max_steps).sum(), 1)
        return read_into_memory(select_episodes(self, np.isin(np.arange(len(self)), order[:count])))

    @cached_property
    def starts(self) -> np.ndarray:
        """The row of each episode's first step [E]."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def last_indices(self) -> np.ndarray:
        """The row of each episode's last step [E]."""
        return self.starts + self.lengths - 1

    @property
    def has_images(self) -> bool:
        return bool(self.image_shape or self.schema.images)

    @cached_property
    def steps(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def returns(self) -> np.ndarray | None:
        """Each episode's sum of rewards [E], in float64."""
        if self.rewards is None:
            return None
        if isinstance(self.rewards, MappedArray):
            return self.rewards.summary.sums
        return np.add.reduceat(self.rewards, self.starts, dtype=np.float64)

    def map_observations(
        self, transform: Callable[[np.ndarray], Any], fields: Fields
    ) -> "Episodes":
        """Returns a copy with `transform` applied to the observations [N, O] and the final ones."""
        final = None if self.final_observations is None else transform(self.final_observations)
        observations = transform(self.observations)
        return replace(self, observations=observations, final_observations=final, fields=fields)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> "Episodes":
        index = range(len(self))[index]
        rows = slice(self.starts[index], self.starts[index] + self.lengths[index])
        return _select_rows(self, rows, slice(index, index + 1))

    def __iter__(self) -> Iterator["Episodes"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Episodes({len(self)} episodes, {self.steps} steps)"


def split_into_chunks(row_count: int, row_size: int = 1) -> list[slice]:
    """Returns slices over `row_count` rows, each small enough for float64 temporaries."""
    step = max(min(_CHUNK_ROWS, 256 * _CHUNK_ROWS // row_size), 1)
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]


def compute_min_max(values: np.ndarray) -> np.ndarray:
    """Returns the minimum and maximum [2, C] of each column of `values` [N, C], ignoring NaN."""
    if isinstance(values, MappedArray):
        return np.array([values.min(axis=0), values.max(axis=0)])
    fold, size = max(min(len(values), 4096 // values.shape[1]), 1), values.shape[1]
    folded_row_count = len(values) // fold * fold
    wide = values[:folded_row_count].reshape(-1, fold * size)  # NumPy is slow to reduce short rows
    ends = (
        np.r_[function.reduce(wide).reshape(fold, size), values[folded_row_count:]]
        for function in (np.fmin, np.fmax)
    )
    return np.array([np.fmin.reduce(next(ends)), np.fmax.reduce(next(ends))])


def get_arrays(episodes: Episodes) -> dict[str, Any]:
    """Returns the array fields that are not None, by name."""
    fields = {name: getattr(episodes, name) for name in STEP_FIELDS + EPISODE_FIELDS}
    return {name: values for name, values in fields.items() if values is not None}


def select_episodes(episodes: Episodes, mask: np.ndarray) -> Episodes:
    """Returns the episodes for which `mask` [E] is true."""
    if not episodes.is_on_disk:
        return _select_rows(episodes, np.repeat(mask, episodes.lengths), mask)
    fields: dict[str, Any] = {
        name: values.select_episodes(mask) if name in STEP_FIELDS else values[mask]
        for name, values in get_arrays(episodes).items()
    }
    return replace(episodes, stored_fingerprint="", **fields)


def read_into_memory(episodes: Episodes) -> Episodes:
    return _select_rows(episodes, slice(None), slice(None)) if episodes.is_on_disk else episodes


def _select_rows(
    episodes: Episodes, rows: slice | np.ndarray, entries: slice | np.ndarray
) -> Episodes:
    fields: dict[str, Any] = {
        name: values[rows if name in STEP_FIELDS else entries]
        for name, values in get_arrays(episodes).items()
    }
    return replace(episodes, **fields)


def select_top_percent(episodes: Episodes, percent: float, scores: np.ndarray) -> Episodes:
    """Returns the best episode by `scores` [E], and the next best within `percent` of the steps."""
    order = np.argsort(-scores, kind="stable")
    fits = episodes.lengths[order].cumsum() <= percent * episodes.steps / 100
    return select_episodes(episodes, np.isin(np.arange(len(order)), order[: max(fits.sum(), 1)]))


def concatenate_and_clear(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenates `arrays` and empties the list, so that at most one of them is held twice."""
    end = sum(map(len, arrays))
    result = np.empty(
        (end, *arrays[0].shape[1:]), np.result_type(*{array.dtype for array in arrays})
    )
    while arrays:
        array = arrays.pop()
        result[end - len(array) : end], end = array, end - len(array)
    return result


def concatenate_episodes(datasets: Sequence[Episodes]) -> Episodes:
    arrays = [get_arrays(item) for item in datasets]
    fields: dict[str, Any] = {k: np.concatenate([item[k] for item in arrays]) for k in arrays[0]}
    return replace(datasets[0], **fields)


def compute_fingerprint(episodes: Episodes) -> str:
    """Returns a hash of the content, independent of the file format."""
    if episodes.is_on_disk and episodes.stored_fingerprint:
        return episodes.stored_fingerprint
    digest = hashlib.sha256()
    for name, values in get_arrays(episodes).items():
        digest.update(f"{name}{values.shape}{values.dtype}".encode())
        for rows in split_into_chunks(len(values), values[0].size):
            chunk = values[rows]
            # Predicted rewards differ slightly between machines.
            if name == "rewards" and episodes.labelled is not None:
                chunk = np.where(episodes.labelled[rows], chunk, 0)
            digest.update(np.ascontiguousarray(chunk).data)
    if (schema := episodes.schema).has_text:
        categories = [names for _, names in schema.categories], schema.list_action_categories(0)
        digest.update(repr(categories).encode())
    return digest.hexdigest()[:16]
