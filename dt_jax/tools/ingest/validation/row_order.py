"""Groups the rows by id and file, and sorts each group by its clock."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import FLAGS, StepTable


def compute_order(groups: np.ndarray, clock: np.ndarray | None = None) -> np.ndarray:
    """Returns a stable sort order [N]. Most sources are sorted already, which is quick to see."""
    changes = np.diff(groups)
    if (changes >= 0).all() and (clock is None or (np.diff(clock)[changes == 0] >= 0).all()):
        return np.arange(len(groups))
    return np.lexsort([groups] if clock is None else [clock, groups])


def _apply_order(table: StepTable, order: np.ndarray) -> None:
    if (np.diff(order) < 0).any():
        table.select_rows(order)


def check_interleaving(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """Finds the rows of several environments in turn, with no ids, by their next observations."""
    if "episode" in table or not table.has_next_observations:
        return
    is_open, indices = ~table.get_flag_mask(), table["observation_index"]
    rows = np.flatnonzero(is_open[:2000])
    if len(rows) <= 4 or table.find_discontinuities()[rows].mean() <= 0.5:
        return
    later = np.arange(rows[0] + 1, min(len(table), rows[0] + 8193))
    successor = np.full(len(later), table["next_index"][rows[0]])
    for count in later[~table.are_different(successor, indices[later])][:1] - rows[0]:
        rows = np.flatnonzero(is_open[:-count])
        if table.are_different(table["next_index"][rows], indices[rows + count]).mean() < 0.25:
            yield Issue(
                "row_order",
                f"From {table.locate_row(rows[0])} on, a row's next observation is {count} rows "
                f"later, so {count} environments seem to be interleaved.",
                partial(table.columns.update, group=np.arange(len(table)) % count),
            )


def sort_rows(table: StepTable, context: ReadContext) -> None:
    table.has_declared_episodes = "episode" in table
    groups = table.columns.get("episode", table["group"])
    if not table.is_episode_list and _are_files_separate(table, context):
        groups = table.get_file_indices() * (int(groups.max()) + 1) + groups
    table["group"] = groups
    _apply_order(table, compute_order(groups))
    if "clock" in table:
        _sort_by_clock(table, context)


def _are_files_separate(table: StepTable, context: ReadContext) -> bool:
    """Whether no episode continues from one file to the next. Only tables may be one log."""
    if table.first_group.kind != "log" or len(table.get_file_starts()) < 2:
        return len(table.get_file_starts()) > 1
    files, clock, reason = table.get_file_indices(), table.columns.get("clock"), ""
    if "episode" not in table:
        has_marks = table.has_any(*FLAGS[1:]) or table.has_next_observations
        if not (has_marks or context.split_every or context.episode_length):
            reason = "nothing else marks where one ends"
        if clock is not None:
            starts = np.flatnonzero(np.diff(files, prepend=-1))
            lows, highs = np.minimum.reduceat(clock, starts), np.maximum.reduceat(clock, starts)
            if (np.sort(lows)[1:] <= np.sort(highs)[:-1]).any():
                reason = "their steps or times overlap, and no column has an id"
    elif clock is not None and not table.has_timestamps:
        is_start = clock == clock.min()
        ids = np.unique(np.c_[table["episode"][is_start], files[is_start]], axis=0)[:, 0]
        reason = "each numbers its own episodes" * (len(set(ids)) < len(ids))
    if reason:
        context.notes.append(f"No episode continues from one file to the next, since {reason}.")
    return bool(reason)


def _sort_by_clock(table: StepTable, context: ReadContext) -> None:
    """A clock that restarts marks episodes. Any other gives the order."""
    clock, is_inner = table["clock"], ~table.is_last[:-1]
    order = compute_order(table["group"], clock)
    repeats = np.flatnonzero(is_inner & (np.diff(clock[order]) == 0))
    has_ids = "episode" in table
    if not len(repeats) or (has_ids and table.are_equal(order[repeats], order[repeats + 1]).all()):
        return _apply_order(table, order)
    starts = np.flatnonzero(table.is_first)
    minima = np.repeat(np.minimum.reduceat(clock, starts), np.diff(starts, append=len(table)))
    is_restart, intervals = is_inner & (clock[1:] == minima[1:]), np.diff(clock)
    has_constant = (is_inner & (intervals == 0)).any()
    if has_ids:
        is_regular = (is_restart == is_inner & (intervals < 0)).all() and not has_constant
        if not is_regular or context.is_ignored("shared_ids"):
            return _apply_order(table, order)  # and the repeat raises an error later
        row = table.locate_row(is_restart.argmax() + 1)
        context.notes.append(f"The clock restarts under one id in {row}, which begins an episode.")
    elif not is_restart.any() or (table.has_dates and has_constant):
        return None
    table.has_declared_episodes = True
    return table.split_groups(np.append(is_restart, False))


def check_ring_buffer(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """A ring buffer that has wrapped around holds the end of an episode in its first rows."""
    if not table.has_next_observations or table.has_any("episode", "clock") or table["group"].any():
        return
    is_end = table.get_flag_mask()
    is_different = table.are_different(table["next_index"][-1:], table["observation_index"][:1])
    if is_end.any() and not (is_end[-1] or is_different[0]) and table.is_unique(0):
        yield Issue(
            "row_order",
            f"The first row continues {table.locate_row(len(table) - 1)}, as in a ring buffer that "
            "has wrapped around.",
            partial(table.select_rows, np.roll(np.arange(len(table)), -1 - is_end.argmax())),
        )
