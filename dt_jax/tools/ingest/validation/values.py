"""Checks on the values of columns: error codes, leaked next observations and action masks."""

import re
from collections.abc import Iterator

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.common.formatting import format_number
from dt_jax.data.column_names import normalize_name
from dt_jax.data.episodes import compute_min_max
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import StepTable

_NINES = [10.0**digits - last for digits in range(3, 11) for last in (1, 0.1, 0.01, 0.001)]
_INTEGER_LIMITS = [32767, 32768, 3276.7, 3276.8, 65535, 6553.5, 2**31, 2**32]
_SENTINELS = np.array([*_NINES, *_INTEGER_LIMITS, 8888, 9998], np.float32)
_SAMPLE_SIZE = 5000
_REWARDS = ("rewards", "terms")


def _is_sentinel(values: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(values).clip(max=1e38).astype(np.float32)
    return np.isin(magnitudes, _SENTINELS) | (magnitudes > 1e20)


def _sample_rows(values: np.ndarray) -> np.ndarray:
    """Samples at random, since a stride may meet the same step of every episode."""
    rows = np.random.default_rng(0).integers(len(values), size=_SAMPLE_SIZE)
    return (values[rows] if len(values) > _SAMPLE_SIZE else values).astype(float)


def find_error_codes(values: np.ndarray, role: str) -> Iterator[tuple[int, np.ndarray, str]]:
    """Yields each column of `values` [N, C] that has an error code, its rows, and a description.

    A sentinel such as -9999 must lie further from the other values than their range. A value that
    valid data has more often, such as 999 or -200, must lie ten times as far.
    """
    sample, extremes = _sample_rows(values), compute_min_max(values).astype(float)
    sample[(sample == extremes[0]) | (sample == extremes[1]) | _is_sentinel(sample)] = np.nan
    extremes[np.isinf(extremes)] = np.nan
    low, high = compute_min_max(sample)
    is_sentinel = _is_sentinel(extremes) & ~((extremes > 0) & (extremes < 1000))
    is_possible = _is_sentinel(extremes) | (extremes <= -9) & (extremes % 1 == 0)
    is_possible &= (role == "observations") & ~np.isnan(low)
    is_near = (extremes >= low - (high - low) / 2) & (extremes <= high + (high - low) / 2)
    for side, column in np.argwhere(~is_near & (is_sentinel | is_possible)):
        cells, code = values[:, column], extremes[side, column]
        are_sentinels = _is_sentinel(cells)
        is_code = (
            are_sentinels & (cells * np.sign(code) > 0) if _is_sentinel(code) else cells == code
        )
        if not len(others := cells[~is_code & np.isfinite(cells) & ~are_sentinels]):
            continue
        distance = max(others.min() - cells[is_code].max(), cells[is_code].min() - others.max())
        if is_sentinel[side, column] and role != "rewards":
            is_far = distance > np.ptp(others)
        else:
            is_far = distance > 10 * np.ptp(others) and len(np.unique(_sample_rows(others))) >= 10
            is_far &= _is_sentinel(code) or is_code.sum() > 2
        if is_far:
            limits = map(format_number, (others.min(), others.max()))
            yield int(column), is_code, "the others are from {} to {}".format(*limits)


def _check_role(table: StepTable, context: ReadContext, role: str) -> Iterator[Issue]:
    if context.is_ignored("error_codes") or (role == "observations" and table.has_images):
        return
    values, labels, is_reward = table.get_values(role), table.list_labels(role), role in _REWARDS
    is_last = table.get_flag_mask() | np.append(np.diff(table.get_owners()) != 0, True)
    columns = [
        (column, is_code, description)
        for column, is_code, description in find_error_codes(
            values, "rewards" if is_reward else role
        )
        if labels[column] not in context.vocabulary.columns
        # A reward on an episode's last step is a prize or a penalty.
        and not (is_reward and (is_last | table.is_last)[is_code].all())
    ]

    def clear_cells() -> None:
        cleared, extra = np.array(values), table.extra_observations
        rows, is_first = np.arange(len(table)), table.is_first
        for column, is_code, _ in columns:
            cleared[is_code, column] = np.nan
            if role == "observations":
                extra[np.isin(extra[:, column], values[is_code, column]), column] = np.nan
                sources = np.maximum.accumulate(np.where(is_code & ~is_first, 0, rows))
                cleared[:, column] = cleared[sources, column]
        table.set_values(role, cleared)

    for column, is_code, description in columns[:1]:
        yield Issue(
            "error_codes",
            f"{labels[column]} is {values[is_code, column][0]:g} in {table.locate_rows(is_code)}, "
            f"where {description}. It seems to be an error code."
            + f" So do values in {len(columns) - 1:,} more columns."
            * (len(columns) > 1),
            clear_cells,
        )


def check_reward_terms(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """An error code shows in its own column, and no longer in the weighted sum."""
    if "terms" in table:
        yield from _check_role(table, context, "terms")


def check_error_codes(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    for role in ("observations", *filter(table.has_any, ("actions", "rewards"))):
        yield from _check_role(table, context, role)


def check_next_columns(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """A column such as `x_after` or `s2` may hold the next row's `x` or `s`."""
    names, patterns = table.first_group.roles["observations"], context.columns.observations
    if len(names) != table.observations.shape[1] or (patterns and "*" not in patterns):
        return
    rows = np.flatnonzero(~table.is_last[:2000])
    by_length = sorted(enumerate(names), key=lambda pair: -len(pair[1]))
    columns = {normalize_name(name): column for column, name in by_length}
    for column, name in enumerate(names):
        for suffix in ("$", r"_?\d$", r"_[^_]+$"):
            if (other := columns.get(re.sub(suffix, "", normalize_name(name)), column)) == column:
                continue
            next_values = table.observations[rows + 1, other]
            change_count = (next_values != table.observations[rows, other]).sum()
            if (table.observations[rows, column] == next_values).all() and change_count > 4:
                yield Issue(
                    "next_columns",
                    f"{name!r} always holds the next row's {names[other]!r}, which a policy cannot "
                    "know when it acts. Leave it out with --config.data.columns.observations.",
                )


def parse_action_masks(table: StepTable) -> np.ndarray | None:
    if (masks := table.columns.get("allowed")) is None:
        return None
    if (is_invalid := ~np.isin(masks, (0, 1)).all(axis=1)).any():
        raise UserError(f"The action mask is not all 0 or 1 in {table.locate_rows(is_invalid)}.")
    if (is_empty := masks.sum(axis=1) == 0).any():
        raise UserError(f"The action mask allows no action in {table.locate_rows(is_empty)}.")
    return masks == 1
