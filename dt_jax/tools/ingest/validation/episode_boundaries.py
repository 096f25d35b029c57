"""Where episodes end. Ids, clocks, flags and next observations must agree."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import END_FLAGS, FLAGS, StepTable
from dt_jax.tools.ingest.validation import clocks

_MARKERS = ("episode_ends", "episode_starts")


def parse_flags(table: StepTable, context: ReadContext) -> None:
    """Converts the flags to booleans. A row with no action need have none."""
    for role in filter(table.has_any, FLAGS):
        values = table[role]
        if (is_invalid := (values != 0) & (values != 1) & ~table.lacks_action).any():
            value = values[is_invalid][0]
            problem = "is empty" if np.isnan(value) else f"has {value:g}"
            raise UserError(f"{role} must be 0 or 1, and {table.locate_row(is_invalid)} {problem}.")
        table[role] = values == 1
    if _has_continuation_masks(table) and not table.has_any("terminals", "dones", "episode"):
        table["terminals"] = ~table.columns.pop("masks")


def _has_continuation_masks(table: StepTable) -> bool:
    return "masks" in table and table.first_group.roles["masks"] == ["masks"]


def align_observations(table: StepTable, context: ReadContext) -> None:
    """Arrays may hold each episode's final observation too, and so more observations than rows."""
    if len(table.observations) == len(table):
        return
    is_start = np.isin(table["input_row"], table.get_file_starts())
    is_start |= table.get_flag_mask("episode_starts")
    if "episode" in table:
        is_start[1:] |= np.diff(table["episode"]) != 0
    elif "clock" in table:
        is_start[1:] |= np.diff(table["clock"]) <= 0
    is_end = _limit_lengths(np.roll(is_start, -1) | table.get_flag_mask(), context.episode_length)
    if len(table.observations) != len(table) + is_end.sum():
        raise UserError(
            f"Its arrays differ in their number of rows: observations {len(table.observations)}, "
            f"actions {len(table)}."
        )
    table["observation_index"] = table["input_row"] + np.cumsum(is_end) - is_end
    table["next_index"] = table["observation_index"] + 1


def move_flags_to_last_rows(table: StepTable, context: ReadContext) -> None:
    """If a row with only an observation follows each flag, it belongs to the flagged episode."""
    lacks_action = table.lacks_action
    is_flagged = table.get_flag_mask() & ~lacks_action
    if is_flagged.any() and not lacks_action[0] and np.roll(lacks_action, -1)[is_flagged].all():
        for role in filter(table.has_any, END_FLAGS):
            table[role] = np.roll(table[role] & is_flagged, 1) | table[role] & ~is_flagged


def check_late_flags(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """Some loggers, such as CleanRL's, flag an ending on the first row of the next episode."""
    if table.has_next_observations or table.has_any(*_MARKERS):
        return
    is_flagged, is_first = table.get_flag_mask(), table.is_first
    is_isolated = is_flagged & ~np.roll(is_flagged, 1) & ~np.roll(is_flagged, -1)
    rows = np.flatnonzero(is_isolated & ~is_first & ~table.is_last)[:200]
    if len(rows) < 8 or not table.is_continuous:
        return
    triples = [table.get_observations(table["observation_index"][rows + k]) for k in (-1, 0, 1)]
    values = np.nan_to_num(np.array(triples, float), posinf=0, neginf=0)
    before, after = np.abs(np.diff(values, axis=0) / (values.std(axis=(0, 1)) + 1e-30)).sum(axis=2)
    if (before > 1.5 * after).mean() > 0.9:
        roles = filter(table.has_any, END_FLAGS)
        yield Issue(
            "late_flags",
            f"The observations jump just before each flag, as in {table.locate_row(rows[0])}, and "
            "are continuous after it. The flag seems to be on the next episode's first row.",
            partial(table.columns.update, {r: np.roll(table[r] & ~is_first, -1) for r in roles}),
        )


def _get_flagged_ends(table: StepTable) -> np.ndarray:
    if "episode_ends" in table:
        return table["episode_ends"]
    return (
        np.roll(table["episode_starts"], -1) if "episode_starts" in table else table.get_flag_mask()
    )


def _classify_inner_flags(table: StepTable, context: ReadContext) -> tuple[np.ndarray, str]:
    """Returns the flags within declared episodes, and "split", "stray_flags" or "inner_flags"."""
    is_flagged, is_last = _get_flagged_ends(table), table.is_last
    is_inner = is_flagged & ~np.roll(is_flagged, -1) & ~is_last
    if not table.has_declared_episodes or context.split_every:
        return is_inner, "split"
    if not is_inner.any():
        return is_inner, ""
    is_break = table.find_discontinuities()[is_inner]
    if table.has_next_observations and not is_break.any() and "inner_flags" not in context.mend:
        return is_inner, "stray_flags"
    # An id with several endings names a machine or an environment.
    are_machines = is_inner.sum() >= is_last.sum()
    are_machines &= not (table.has_step_numbers or table.is_episode_list)
    is_split = is_break.all() or are_machines or table.first_group.kind == "stacked"
    is_split = (is_split and not context.is_ignored("inner_flags")) or "inner_flags" in context.mend
    return is_inner, "split" if is_split else "inner_flags"


def check_inner_flags(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    is_inner, kind = _classify_inner_flags(table, context)
    if kind.endswith("_flags"):
        message = f"An ending is flagged in {table.locate_rows(is_inner)}, but its episode goes on."
        yield Issue(kind, message + " So do its next observations." * (kind == "stray_flags"))


def _find_repeated_terminals(table: StepTable) -> np.ndarray:
    is_terminal = table.get_flag_mask("terminals", "dones")
    return is_terminal & np.roll(is_terminal, -1) & ~table.is_last


def _find_confirmed_ends(table: StepTable, context: ReadContext) -> np.ndarray | None:
    """Returns the flagged ends, if next observations can tell a run of flags from short episodes.

    Among a few integer states they cannot, since an episode may begin where the last one ended.
    """
    if not table.has_next_observations or table.has_any(*_MARKERS):
        return None
    is_run = _find_repeated_terminals(table) & ~table.find_discontinuities()
    if is_run.any() and not (table.is_continuous or context.is_ignored("flag_runs")):
        return None
    return table.get_flag_mask("terminals", "dones") & ~is_run | table.get_flag_mask("timeouts")


def check_stray_flags(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    if table.has_declared_episodes or (is_end := _find_confirmed_ends(table, context)) is None:
        return
    is_break = table.find_discontinuities()
    is_stray = is_end & ~is_break & ~table.is_last
    if 0 < is_stray.sum() <= (is_end & is_break).sum() and table.is_unique(is_stray.argmax() + 1):
        yield Issue(
            "stray_flags",
            f"An ending is flagged in {table.locate_rows(is_stray)}, but the observations go on.",
            partial(table.columns.update, is_stray=is_stray),
        )


def split_at_flags(table: StepTable, context: ReadContext) -> None:
    if _classify_inner_flags(table, context)[1] != "split":
        return None
    if (is_end := _find_confirmed_ends(table, context)) is not None:
        return table.split_groups(is_end & ~table.get_flag_mask("is_stray"))
    is_end = _get_flagged_ends(table)
    is_marked = table.has_any(*FLAGS[1:]) or table.has_declared_episodes
    are_files = table["group"].any() and not (is_end & ~table.is_last).any()
    has_length = context.episode_length or context.split_every
    if not (is_marked or table.has_next_observations or are_files or has_length):
        raise UserError(
            "Its episodes cannot be told apart: nothing marks those that ran out of time. Give "
            "their length, or any greater if none did, with --config.data.episode_length=N, or "
            "add 'timeouts' or 'episode' to the data. If the process never ends, split it with "
            "--config.data.split_every=N."
        )
    if not table.has_any(*_MARKERS):
        is_repeated = _find_repeated_terminals(table) & ~table.get_flag_mask("timeouts")
        table["follows_terminal"] = np.roll(is_repeated, 1)
    return table.split_groups(is_end)


def check_flag_runs(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """A terminal flag that stays on, or is inverted, makes episodes of one step."""
    if (is_repeat := table.columns.get("follows_terminal")) is None:
        return
    lengths = np.diff(np.flatnonzero(table.is_last), prepend=-1)
    is_confirmed = table.has_declared_episodes or table.has_next_observations or len(lengths) < 20
    is_inverted = 0.75 < np.mean(lengths == 1) < 1 and lengths.max() == 2
    if is_inverted and table.is_continuous and not is_confirmed:
        yield Issue(
            "single_steps",
            f"Of {len(lengths):,} episodes, {(lengths == 1).sum():,} have one step. If a flag is "
            "inverted, so that it is 0 at an ending, name its column 'not_done'.",
        )
    if not is_repeat.any() or lengths.max() < 5 or np.median(lengths[lengths > 1]) < 5:
        return
    is_run_end = is_repeat & ~np.roll(is_repeat, -1)
    terminal_count = (table.get_flag_mask("terminals", "dones") & ~is_repeat).sum()
    if (is_repeat & np.roll(is_repeat, 1)).any() or is_repeat.sum() > max(len(lengths) / 10, 2):
        yield Issue(
            "flag_runs",
            f"The terminal flag stays on in {table.locate_rows(is_repeat)}, after an ending.",
            partial(table.drop_rows, is_repeat),
            table.get_flag_mask("timeouts")[is_run_end].all()
            or is_run_end.sum() > terminal_count / 2,
        )


def _find_breaks(table: StepTable, context: ReadContext) -> tuple[np.ndarray, bool, bool]:
    """Returns the inner discontinuities, whether they are few, and whether they mark timeouts."""
    is_last = table.is_last
    is_break = table.find_discontinuities() & ~is_last
    if context.split_every and is_break.any():  # a gap in a stream explains a break
        is_break &= clocks.compute_relative_intervals(table) <= clocks.GAP
    are_few = is_break.sum() <= max((~is_last).sum() / 2, 4 * (not table.has_declared_episodes))
    return (
        is_break,
        are_few,
        not (table.has_declared_episodes or table.has_any("timeouts", *_MARKERS)),
    )


def check_breaks(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    is_break, are_few, are_timeouts = _find_breaks(table, context)
    if is_break.any() and not (are_few and are_timeouts):
        yield Issue(
            "breaks",
            "Within an episode, the next observation is not that of the following row in "
            f"{table.locate_rows(is_break)}. "
            f"{'A flag or a row is missing' if are_few else 'The rows may be shuffled'}.",
            partial(table.split_groups, is_break),
        )


def _limit_lengths(is_end: np.ndarray, length: int | None) -> np.ndarray:
    """Also ends each episode that has lasted `length` steps."""
    if not length:
        return is_end
    rows = np.arange(len(is_end))
    first_rows = np.maximum.accumulate(np.where(np.roll(is_end, 1), rows, 0))
    return is_end | ((rows - first_rows) % length == length - 1)


def _exceeds_length(table: StepTable, limit: int | None) -> int:
    """Returns the longest group's length if that exceeds `limit`, and otherwise 0."""
    longest = np.diff(np.flatnonzero(table.is_last), prepend=-1).max()
    # One row more than the limit may hold only an observation.
    has_extra_row = bool(table.first_group.layout.extra_row or table.lacks_action.any())
    return longest if limit and longest > limit + has_extra_row else 0


def check_lengths(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    limit = context.episode_length
    if (
        "episode" in table
        and not context.split_every
        and (longest := _exceeds_length(table, limit))
    ):
        yield Issue(
            "long_episodes",
            f"data.episode_length is {limit}, but the data marks episodes of up to {longest:,} "
            f"steps. If they are streams, use data.split_every={limit} instead.",
            partial(table.split_groups, _limit_lengths(table.is_last, limit)),
        )


def finish_episodes(table: StepTable, context: ReadContext) -> None:
    """Splits at the time limits that no flag marks, and sets `terminals`."""
    is_break, _, are_timeouts = _find_breaks(table, context)
    if are_timeouts and is_break.any():
        table.split_groups(is_break)
    if table.has_step_numbers:
        clocks.require_increasing(table, allows_gaps=bool(context.split_every))
    if "episode" not in table and _exceeds_length(table, context.episode_length):
        table.split_groups(_limit_lengths(table.is_last, context.episode_length))
    if "clock" in table and not table.has_step_numbers:
        clocks.require_increasing(table, allows_gaps=True)
    if context.drops_tail and not (table.is_episode_list or table.get_flag_mask()[-1]):
        table.drop_rows(table["group"] == table["group"][-1])

    is_terminal = table.get_flag_mask("terminals" if "terminals" in table else "dones")
    if "terminals" not in table or "not_terminals" in table.first_group.roles:
        is_terminal &= ~table.get_flag_mask("timeouts")
    if "masks" in table and "terminals" not in table:
        is_stop = ~table["masks"]
        if (is_stop.any() or _has_continuation_masks(table)) and table.is_last[is_stop].all():
            is_terminal = is_stop
    table["terminals"] = is_terminal
