"""Detects and clips extreme values, which would dominate a column's normalization."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from dt_jax.common.flatten import list_column_labels
from dt_jax.common.formatting import format_number
from dt_jax.data import memmap
from dt_jax.data.episodes import Episodes, compute_min_max

_SAMPLE_SIZE, _MIN_ROW_COUNT = 20_000, 20
MIN_DISTANCE = 20  # of an outlier from the typical range, in multiples of that range
_MAX_MESSAGE_COUNT = 5


class Outliers(NamedTuple):
    """The outliers of one column."""

    column: int
    rows: np.ndarray
    typical_range: tuple[float, float]  # the range of the middle 99% of the column
    limits: tuple[float, float]  # outside which a value is an outlier

    def clip(self, values: np.ndarray) -> np.ndarray:
        """Returns a copy of `values` [N, C] with the outliers clipped to the typical range."""
        values, rows = values.copy(), memmap.find_rows_outside(values, self.column, *self.limits)
        values[rows, self.column] = values[rows, self.column].clip(*self.typical_range)
        return values

    def describe_range(self) -> str:
        return (
            f"from {format_number(self.typical_range[0])} to {format_number(self.typical_range[1])}"
        )


def _find_outliers(values: np.ndarray, role: str, min_distance: float) -> Iterator[Outliers]:
    """Yields the outliers of each column of `values` [N, C] that has any."""
    if values.dtype == np.uint8 or len(values) < _MIN_ROW_COUNT:
        return
    sample_indices = np.linspace(0, len(values) - 1, min(len(values), _SAMPLE_SIZE), dtype=int)
    sample = np.sort(values[sample_indices].astype(float), axis=0)
    tail, quarter = max(len(sample) // 200, 1), len(sample) // 4
    low, high = sample[tail], sample[-1 - tail]
    margin = min_distance * (high - low)
    lowest, highest = compute_min_max(values)
    # In a nearly constant column, the rare other values carry the information.
    is_suspect = (sample[quarter] < sample[-1 - quarter]) & np.isfinite(highest - lowest)
    is_suspect &= (lowest < low - margin) | (highest > high + margin)
    for column in np.flatnonzero(is_suspect).tolist():
        limits = low[column] - margin[column], high[column] + margin[column]
        outlier_values = values[rows := memmap.find_rows_outside(values, column, *limits), column]
        beyond = np.maximum(low[column] - outlier_values, outlier_values - high[column])
        # Observations are scaled by their variance, which a long tail hardly moves.
        added_variance = np.square(beyond).sum() / len(values)
        if role != "observations" or added_variance > (high - low)[column] ** 2:
            yield Outliers(column, rows, (low[column], high[column]), limits)


def list_labels(episodes: Episodes, role: str) -> list[str]:
    fields = episodes.fields if role == "observations" else episodes.schema.action_fields
    return list_column_labels(fields, getattr(episodes, role).shape[1])


def _iterate_outliers(episodes: Episodes, min_distance: float) -> Iterator[tuple[str, Outliers]]:
    # A rare bright pixel is no error.
    for role in ("observations", "actions")[episodes.has_images :]:
        for outliers in _find_outliers(getattr(episodes, role), role, min_distance):
            yield role, outliers


def describe_outliers(episodes: Episodes, min_distance: float = MIN_DISTANCE) -> list[str]:
    """Returns a message for each of the first few columns that have outliers."""
    messages = []
    for role, outliers in islice(_iterate_outliers(episodes, min_distance), _MAX_MESSAGE_COUNT):
        row, column, others = outliers.rows[0], outliers.column, len(outliers.rows) - 1
        episode = np.searchsorted(episodes.starts, row, side="right") - 1
        messages.append(
            f"The {role} hold {format_number(getattr(episodes, role)[row, column], 6)} at episode "
            f"{episode}, step {row - episodes.starts[episode]}, in "
            f"{list_labels(episodes, role)[column]}, where nearly all are "
            f"{outliers.describe_range()}." + f" {others:,} more are as far out." * bool(others)
        )
    return messages


def clip_outliers(episodes: Episodes) -> Episodes:
    """Returns `episodes` with outlier observations and actions clipped, and a warning for each."""
    warnings = (f"{text} It is clipped to that range." for text in describe_outliers(episodes))
    clipped = replace(episodes, warnings=(*episodes.warnings, *warnings))
    for role, outliers in _iterate_outliers(episodes, MIN_DISTANCE):
        values = memmap.transform_rows(getattr(clipped, role), outliers.clip, outliers.rows)
        clipped = replace(clipped, **{role: values})
    return clipped
