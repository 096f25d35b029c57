"""Step numbers and times: clocks that wrap around, and gaps in a stream."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import FLAGS, StepTable

GAP = 1.5  # in typical intervals, so that jitter is no gap and one missing row is
_SHORT_GAP = 4.5  # likewise: up to three missing rows
_MIN_RATE_CHANGE_LENGTH = 8  # equal intervals, which show that the sampling rate has changed
_HOUR = 3600e9  # dates are in nanoseconds


def require_clock(table: StepTable, context: ReadContext) -> None:
    """Raises `UserError` for a row with no id or no valid time. Drops a constant clock."""
    for role, name in (("episode", "episode"), ("step", "clock"), ("time", "clock")):
        if name in table and role in table.first_group.roles:
            is_empty = table[name] < 0 if role == "episode" else np.isnan(table[name])
            if is_empty.any():
                column = table.first_group.roles[role][0]
                raise UserError(f"There is no {column!r} in {table.locate_row(is_empty)}.")
    if (clock := table.columns.get("clock")) is None:
        return
    if "episode" not in table and not np.ptp(clock) and 0 < table.get_flag_mask().mean() < 1:
        del table.columns["clock"]  # such as a step size
    elif not table.has_step_numbers and len(table) > 10:
        low, high = np.quantile(clock[:: len(clock) // 5000 + 1], [0.25, 0.75])
        is_unset = (clock <= 0) & (low > 50 * (high - low) > 0) & (low > 1e9)
        if (is_unset := is_unset | (low >= 0) & np.isin(clock, (-999, -9999, -99999))).any():
            time = table.format_time(clock[is_unset][0])
            raise UserError(f"The time in {table.locate_rows(is_unset)} is {time}, which is unset.")


def _get_intervals(table: StepTable, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows in file order by owner, and each one's interval to the next, or NaN."""
    order = np.argsort(owners, kind="stable")
    return order, np.where(np.diff(owners[order]) == 0, np.diff(table["clock"][order]), np.nan)


def _add_after_rows(table: StepTable, order: np.ndarray, offsets: np.ndarray) -> None:
    """Adds each of `offsets` [N - 1] to its owner's later times. NaN separates the owners."""
    totals = np.nancumsum(np.r_[0, offsets])
    first_rows = np.maximum.accumulate(np.arange(len(order)) * np.r_[True, np.isnan(offsets)])
    table["clock"] = table["clock"].astype(float)
    table["clock"][order] += totals - totals[first_rows]


def _has_relative_times(table: StepTable) -> bool:
    return "clock" in table and not (table.has_step_numbers or table.has_timestamps)


def unwrap_time_of_day(table: StepTable, context: ReadContext) -> None:
    """Makes hours, minutes or seconds of the day increase past midnight, in file order."""
    has_boundaries = context.split_every or table.has_any("episode", *FLAGS)
    if not (_has_relative_times(table) and has_boundaries) or context.is_ignored("time_order"):
        return
    clock, (order, intervals) = table["clock"], _get_intervals(table, table.get_owners())
    period = next((size for size in (24, 1440, 86_400) if clock.max() <= size), np.inf)
    wraps = intervals[intervals < 0] + period
    starts = clock[order][np.r_[True, np.isnan(intervals)]]
    # If every episode starts at the minimum, a return to it is a restart.
    if len(wraps) and starts.max() > clock.min() >= 0 and (wraps <= period / 8).all():
        _add_after_rows(table, order, period * (intervals < 0) + 0 * intervals)


def unwrap_daylight_saving(table: StepTable, context: ReadContext) -> None:
    """Keeps local times in file order through the hour that repeats when clocks are set back."""
    if not table.has_dates or "clock" not in table or len(table) < 3:
        return
    order, intervals = _get_intervals(table, table.columns.get("episode", table["group"]))
    if (intervals < 0).sum() > (intervals > 0).sum():  # newest first
        order, intervals = order[::-1], -intervals[::-1]
    if not (is_repeated := intervals <= 0).any() or not (intervals > 0).any():
        return
    times = table["clock"][order[1:][is_repeated]].astype("M8[ns]") + np.timedelta64(1, "h")
    days, elapsed = times.astype("M8[D]"), intervals[is_repeated] + _HOUR
    is_change = np.is_busday(days, weekmask="Fri Sat Sun") & (times - days < np.timedelta64(5, "h"))
    is_change &= np.isin(days.astype("M8[M]").astype(int) % 12 + 1, (3, 4, 9, 10, 11))
    is_change &= (elapsed > 0) & (elapsed <= _SHORT_GAP * np.median(intervals[intervals > 0]))
    if is_change.all():
        _add_after_rows(table, order, _HOUR * is_repeated + 0 * intervals)
        row = table.locate_row(order[1:][is_repeated][0])
        context.notes.append(f"Daylight saving time ends at {row}, so that hour is read twice.")


def check_time_order(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """A column named `T` may be a temperature, and one named `time` a duration or a countdown."""
    is_named = context.columns.time or table.first_group.layout.names.get("time")
    if is_named or not _has_relative_times(table):
        return
    clock, owners = table["clock"], table.get_owners()
    order, intervals = _get_intervals(table, owners)
    is_decrease, increases = intervals < 0, intervals[intervals > 0]
    is_restart = len(increases) and (clock[order][1:][intervals <= 0] == clock.min()).all()
    if is_restart or not (is_decrease & (np.diff(table.get_file_indices()[order]) == 0)).any():
        return
    spacing = np.diff(clock[np.lexsort([clock, owners])])[~np.isnan(intervals)]
    is_even = np.isclose(spacing, np.median(spacing), rtol=0.02).mean() > 0.7 and np.median(spacing)
    if is_even and 0.2 < len(increases) / len(spacing) < 0.8 and np.ptp(increases):
        return  # shuffled rows of a regular clock
    yield Issue(
        "time_order",
        f"{table.first_group.roles['time'][0]!r} would order the rows, but it decreases in "
        f"{table.locate_rows(order[1:][is_decrease])}, and may not be a time.",
        partial(table.columns.pop, "clock"),
    )


def require_increasing(table: StepTable, *, allows_gaps: bool) -> None:
    """Raises `UserError` for a step number or a time that repeats or is missing in its group."""
    intervals, is_inner = np.diff(table["clock"]), ~table.is_last[:-1]
    is_wrong = is_inner & (intervals <= 0)
    if not allows_gaps and is_inner.any() and not is_wrong.any():
        is_wrong = is_inner & (intervals > GAP * intervals[is_inner].min())
    if not is_wrong.any():
        return
    row, key = is_wrong.argmax(), "step" if table.has_step_numbers else "time"
    before, after = map(table.format_time, table["clock"][row : row + 2])
    value = f"step {after}" if key == "step" else f"a time, {after}"
    problem = f"repeats {value}" if intervals[row] == 0 else f"goes back to {value}"
    problem = f"has a gap from step {before} to {after}" if intervals[row] > 0 else problem
    raise UserError(
        f"Episode {table.get_episode_name(row)} {problem}, in {table.locate_row(row + 1)}."
        + " If several machines are interleaved, name their column with data.columns.episode."
        * ("episode" not in table)
        + f" If {table.first_group.roles[key][0]!r} is no {key}, add "
        f"--config.data.columns.{key}=none."
    )


def compute_relative_intervals(table: StepTable) -> np.ndarray:
    """Returns the time [N] to each row's successor, in its stream's typical intervals."""
    result, is_last = np.zeros(len(table)), table.is_last
    if "clock" not in table or is_last.all():
        return result
    rows = np.flatnonzero(~is_last)
    intervals, streams = np.diff(table["clock"])[rows], np.cumsum(is_last)[rows]
    if intervals.max() <= GAP * intervals.min():
        return result
    counts = np.bincount(streams)
    middles = (counts.cumsum() - counts + (counts - 1) // 2)[streams]
    medians = intervals[np.lexsort([intervals, streams])][middles]
    # A stream of a few rows has too few intervals for a median of its own.
    medians = np.where(counts[streams] < 3, np.quantile(intervals, 0.5, method="lower"), medians)
    runs = np.cumsum(~np.isclose(intervals, np.roll(intervals, 1), rtol=0.1))
    medians = np.where(np.bincount(runs)[runs] >= _MIN_RATE_CHANGE_LENGTH, intervals, medians)
    result[rows] = intervals / np.maximum(medians, np.finfo(float).tiny ** 0.5)
    return result


def _describe_first_gap(table: StepTable, is_gap: np.ndarray) -> str:
    before, after = map(table.format_time, table["clock"][is_gap.argmax() :][:2])
    return f"The first is from {before} to {after}, after {table.locate_row(is_gap)}."


def check_gaps(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """A gap starts a new stream, so many of them may leave few whole segments."""
    if not (length := context.split_every):
        return
    is_last, intervals = table.is_last, compute_relative_intervals(table)
    is_gap, is_short = intervals > GAP, (intervals > GAP) & (intervals < _SHORT_GAP)

    def count_full_steps(is_split: np.ndarray) -> int:
        lengths = np.diff(last_rows := np.flatnonzero(is_last | is_split), prepend=-1)
        return np.where(table["terminals"][last_rows], lengths, lengths - lengths % length).sum()

    max_steps, steps = count_full_steps(is_last), count_full_steps(is_gap)
    # Lost rows fall anywhere. A night or a weekend recurs regularly, and is a real stop.
    is_random = is_short.sum() >= 5 and len(np.unique(np.diff(np.flatnonzero(is_short)))) > 2
    if is_random and steps < 0.75 * max_steps and "gaps" not in context.mend:
        yield Issue(
            "short_gaps",
            f"{is_short.sum():,} gaps of a few rows would fragment the streams. "
            f"{_describe_first_gap(table, is_short)}",
            partial(table.columns.update, is_joined=is_short),
            is_specific=not context.is_ignored("gaps"),
        )
        is_gap = is_gap & ~is_short
    if is_gap.any():
        yield Issue(
            "gaps",
            f"Between its {is_gap.sum():,} gaps, few streams or none reach the {length:,} steps of "
            f"data.split_every. {_describe_first_gap(table, is_gap)}",
            partial(table.columns.update, is_joined=is_gap),
            is_specific=count_full_steps(is_gap) < max_steps * (0.5 if is_gap.sum() >= 5 else 1e-9),
        )
    if not max_steps and is_last.sum() > 1:
        yield Issue(
            "short_streams",
            f"None of its {is_last.sum():,} streams reaches the {length:,} steps of "
            "data.split_every. Choose a shorter length, or join them with "
            "--config.data.columns.episode=none.",
        )


def split_at_gaps(table: StepTable, context: ReadContext) -> None:
    if context.split_every:
        is_gap = (compute_relative_intervals(table) > GAP) & ~table.get_flag_mask("is_joined")
        if is_gap.any():
            first = _describe_first_gap(table, is_gap)
            context.notes.append(f"{is_gap.sum():,} gaps each end an episode. {first}")
            table.split_groups(is_gap)
