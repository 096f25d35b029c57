"""A whole source as one table of rows, whatever its format and layout were.

Observations may be large, so they stay where they were read, and a row holds only their index.
"""

import bisect
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.common.flatten import list_column_labels
from dt_jax.data.episodes import split_into_chunks
from dt_jax.tools.ingest.parsing.array_conversion import VectorLayout
from dt_jax.tools.ingest.parsing.array_groups import ArrayGroup

END_FLAGS = ("terminals", "timeouts", "dones", "episode_ends")
FLAGS = (*END_FLAGS, "episode_starts")


class NoStepsError(UserError):
    """Every row was dropped. Another batch of the source may still have steps."""


class Location(NamedTuple):
    first_row: int  # as the rows were read
    file: str
    episode: str  # its number or key, if it is one of a list


@dataclass
class StepTable:
    """`table[name]` has an entry for each of the N rows. Beside the roles, the names are:

    input_row: The row's index as it was read.
    observation_index, next_index: Indices for `get_observations`. A `next_index` of -1 is unknown.
    clock: Its step number or its time.
    group: Equal in the rows that so far form one episode.
    terms: The columns [N, K] of which its reward is a weighted sum.
    labelled: False where its reward is to be learned.
    dummy_row: The `input_row` that held its observation, if episodes begin with a dummy row.
    hash: Identifies a timestamped step, across sources and batches.
    """

    columns: dict[str, np.ndarray]
    observations: np.ndarray  # [N, O], as read
    extra_observations: np.ndarray  # [X, O], next observations that no row has as its own
    vector_layout: VectorLayout
    first_group: ArrayGroup  # without its arrays
    ids: list[str]  # of `table["episode"]`
    locations: list[Location]
    has_dates: bool
    has_next_observations: bool
    has_declared_episodes: bool = False  # whether ids or a clock define the groups
    row_numbers: np.ndarray | None = None  # of the input rows in their files, if some were skipped

    def __len__(self) -> int:
        return len(self.columns["actions"])

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def __setitem__(self, name: str, values: np.ndarray) -> None:
        self.columns[name] = values

    def has_any(self, *names: str) -> bool:
        return not self.columns.keys().isdisjoint(names)

    def select_rows(self, rows: np.ndarray) -> None:
        self.columns = {name: values[rows] for name, values in self.columns.items()}
        if not len(self):
            raise NoStepsError("It holds no steps.")

    def drop_rows(self, rows: np.ndarray) -> None:
        self.select_rows(np.delete(np.arange(len(self)), rows))

    @property
    def is_episode_list(self) -> bool:
        return self.first_group.kind in ("episode", "stacked")

    @property
    def has_step_numbers(self) -> bool:
        return "clock" in self and "step" in self.first_group.roles

    @property
    def has_timestamps(self) -> bool:
        """Whether the clock is absolute: dates, or seconds since 1970."""
        return "clock" in self and (self.has_dates or self["clock"].min() > 1e9)

    @property
    def has_images(self) -> bool:
        return bool(self.vector_layout.image_shape or self.vector_layout.schema.images)

    @property
    def is_continuous(self) -> bool:
        """Whether observations are fractional or images, so that two are not equal by chance."""
        sample = self.observations[:: len(self.observations) // 1000 + 1]
        return self.has_images or bool((sample % 1 > 0).any())

    @property
    def is_last(self) -> np.ndarray:
        """A mask [N] of each group's last row."""
        return np.append(self["group"][1:] != self["group"][:-1], True)

    @property
    def is_first(self) -> np.ndarray:
        return np.roll(self.is_last, 1)

    @property
    def lacks_action(self) -> np.ndarray:
        is_empty = np.isnan(self["actions"][:, 0])
        is_empty[is_empty] = np.isnan(self["actions"][is_empty]).all(axis=1)
        return is_empty

    def split_groups(self, is_end: np.ndarray) -> None:
        """Also ends a group on each row of the mask `is_end`."""
        self["group"] = np.cumsum(np.roll(self.is_last | is_end, 1), dtype=np.int32) - 1

    def get_flag_mask(self, *roles: str) -> np.ndarray:
        """Returns a mask [N] of the rows that have any of these flags, or any that ends."""
        masks = [self[role] == 1 for role in roles or END_FLAGS if role in self]
        return np.any(masks, axis=0) if masks else np.zeros(len(self), bool)

    def get_observations(self, indices: np.ndarray) -> np.ndarray:
        count = len(self.observations)
        if (is_row := indices < count).all():
            return self.observations[indices]
        values = self.extra_observations[np.maximum(indices - count, 0)]
        values[is_row] = self.observations[indices[is_row]]
        return values

    def get_values(self, role: str) -> np.ndarray:
        """Returns the cells [N, C] of a role. Observations need `compact` first."""
        return self.observations if role == "observations" else self[role].reshape(len(self), -1)

    def set_values(self, role: str, values: np.ndarray) -> None:
        if role == "observations":
            self.observations = values
        else:
            self[role] = values.reshape(self[role].shape)

    def list_labels(self, role: str) -> list[str]:
        """Returns a name for each column of `get_values(role)`."""
        layout, names = self.vector_layout, self.first_group.roles[role.replace("terms", "rewards")]
        if role in ("rewards", "terms"):
            return names if role == "terms" else [" and ".join(names)]
        fields = layout.fields if role == "observations" else layout.schema.action_fields
        size = layout.sizes[role == "actions"]
        return names if len(names) == size else list_column_labels(fields, size)

    def compact(self) -> None:
        """Puts `observations` in the order of the rows, and frees those that no row needs."""
        indices, next_indices = self["observation_index"], self["next_index"]
        if len(indices) == len(self.observations) and (np.diff(indices) == 1).all():
            return
        is_extra = (next_indices >= 0) & (next_indices != np.r_[indices[1:], -1])
        extra = self.get_observations(next_indices[is_extra]).astype(self.extra_observations.dtype)
        self.observations, self.extra_observations = self.observations[indices], extra
        self["observation_index"] = np.arange(len(self))
        self["next_index"] = np.where(next_indices >= 0, self["observation_index"] + 1, -1)
        self["next_index"][is_extra] = len(self) + np.arange(len(extra))

    def is_unique(self, row: Any) -> bool:
        """Whether no other row has its observation, so that a match with it is no coincidence."""
        observation = self.observations[self["observation_index"][row]]
        return (self.observations == observation).all(axis=1).sum() == 1

    def are_different(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns where the observations at two indices differ by more than rounding."""
        result, candidates = np.zeros(len(first), bool), np.flatnonzero(first != second)
        for chunk in split_into_chunks(len(candidates), self.observations.shape[1]):
            rows = candidates[chunk]
            pair = self.get_observations(first[rows]), self.get_observations(second[rows])
            is_known = np.isfinite(pair[0]) & np.isfinite(pair[1])
            result[rows] = (is_known & ~np.isclose(*pair, rtol=1e-6, atol=1e-6)).any(axis=1)
        return result

    def find_discontinuities(self) -> np.ndarray:
        """Returns a mask [N] of the rows whose next observation is not the following row's."""
        if not self.has_next_observations:
            return np.zeros(len(self), bool)
        indices = self["next_index"][:-1], self["observation_index"][1:]
        return np.append(self.are_different(*indices), False)

    def are_equal(self, first: np.ndarray, second: np.ndarray, *roles: str) -> np.ndarray:
        """Returns where two rows agree in their observations and `roles`, or in every value."""
        equal = np.arange(len(first))
        for role in set(roles or ("rewards", "actions", "clock", "episode")) & self.columns.keys():
            left, right = self[role][first[equal]], self[role][second[equal]]
            is_same = (left == right) | (np.isnan(left) & np.isnan(right))
            equal = equal[is_same.all(axis=tuple(range(1, is_same.ndim)))]
        left, right = (self["observation_index"][rows[equal]] for rows in (first, second))
        return np.isin(np.arange(len(first)), equal[~self.are_different(left, right)])

    def get_file_starts(self) -> list[int]:
        """Returns the `input_row` of each file's first row."""
        return list({file: start for start, file, _ in reversed(self.locations)}.values())[::-1]

    def get_file_indices(self) -> np.ndarray:
        starts = self.get_file_starts()
        counts = np.diff(starts, append=max(self["input_row"].max(), starts[-1]) + 1)
        return np.repeat(np.arange(len(starts)), counts)[self["input_row"]]

    def get_owners(self) -> np.ndarray:
        """Returns each row's id, or without ids its file."""
        return self["episode"] if "episode" in self else self.get_file_indices()

    def get_episode_name(self, row: Any) -> str:
        return (
            self.ids[self["episode"][row]] if "episode" in self else f"{self.is_last[:row].sum()}"
        )

    def find_location(self, row: Any) -> Location:
        index = bisect.bisect_right(self.locations, self["input_row"][row], key=lambda at: at[0])
        return self.locations[index - 1]

    def locate_row(self, row: Any) -> str:
        """Names a row as the user counts it. For a mask, that is its first true row."""
        row = row.argmax() if np.ndim(row) else row
        input_row, (start, file, episode) = int(self["input_row"][row]), self.find_location(row)
        number = input_row - start if self.row_numbers is None else self.row_numbers[input_row]
        file = f" of {file}" * bool(file)
        if episode:
            return f"step {number} of episode {episode}{file}"
        has_id = "episode" in self and self["episode"][row] >= 0
        name = f" (id {self.get_episode_name(row)!r})" if has_id else ""
        return f"data row {number + 1}{file}{name}"

    def locate_rows(self, rows: np.ndarray) -> str:
        """Names the first of `rows`, which are indices or a mask, and counts the others."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return self.locate_row(rows.min()) + f" and {len(rows) - 1:,} more" * (len(rows) > 1)

    def format_time(self, value: float) -> str:
        if not self.has_dates:
            return f"{value:.15g}"
        return str(np.datetime64(round(value / 1e6), "ms")).replace("T", " ").removesuffix(".000")
