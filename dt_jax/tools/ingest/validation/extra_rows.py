"""Rows that are no steps: totals, resets, and an episode's extra first or last row."""

import itertools
import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import StepTable

TOTAL = re.compile(
    r"(.* )?(sub|grand ?)?totals?:?|(sum|summe|gesamt|mean|average|avg|median|min|max|std|count):?",
    re.IGNORECASE,
)


def check_totals(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """Finds a spreadsheet's totals by their label, or by their values."""
    if table.is_episode_list:
        return
    starts, is_total = table.get_file_starts(), np.zeros(len(table), bool)
    if "episode" in table:
        ids, codes = table.ids, table["episode"]
        labels = [code for code, name in enumerate(ids) if TOTAL.fullmatch(name)]
        # "Max" may be a person's name, unless every other id is a number.
        if labels and sum(name.isdecimal() for name in ids) < max(len(ids) - len(labels), 1):
            labels = [code for code in labels if "total" in ids[code].lower()]
        is_total = np.isin(codes, np.setdiff1d(labels, codes[1:][np.diff(codes) == 0]))
    for first, end in itertools.pairwise([*starts, len(table)]) if not is_total.any() else ():
        last = end - 1
        is_unnamed = "episode" in table and table["episode"][last] != table["episode"][last - 1]
        is_unnamed |= "clock" in table and np.isnan(table["clock"][last])
        divisors = (1, last - first)[: 1 + is_unnamed] if last - first > 4 else ()
        is_total[last] = any(_is_total(table, slice(first, last), by) for by in divisors)
    if is_total.any():
        message = f"There seems to be a row of totals in {table.locate_rows(is_total)}."
        yield Issue("totals", message, partial(table.drop_rows, is_total))


def _is_total(table: StepTable, rows: slice, divisor: int) -> bool:
    """Whether the row after `rows` holds their sums over `divisor`, and not by chance."""
    distinct_counts = []
    for role in (*filter(table.has_any, ("rewards", "actions")), "observations"):
        values = table.get_values(role)
        cells, expected = values[rows.stop], np.nansum(values[rows], axis=0, dtype=float) / divisor
        if not (np.isnan(cells) | np.isclose(cells, expected, rtol=1e-4, atol=0.006)).all():
            return False
        distinct_counts.append((np.abs(values[rows] - cells) > 0.01).all(axis=0).sum())
    return any(distinct_counts[:-1]) and (sum(distinct_counts) > 1 or np.isnan(cells).any())


def _get_edge_rows(table: StepTable) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns the longer groups' first and last rows, and whether no first row has a reward."""
    is_first, is_last = table.is_first, table.is_last
    first_rows, last_rows = np.flatnonzero(is_first & ~is_last), np.flatnonzero(is_last & ~is_first)
    has_rewards = "rewards" in table and np.nan_to_num(table["rewards"][first_rows]).any()
    return first_rows, last_rows, not has_rewards


def _find_extra_rows(table: StepTable, context: ReadContext) -> tuple[str, np.ndarray]:
    """Returns "first", "last" or "", and those rows: they have no action, or the layout says so."""
    first_rows, last_rows, starts_without_reward = _get_edge_rows(table)
    actions, extra_row = table["actions"], table.first_group.layout.extra_row
    if not len(first_rows):
        return "", first_rows
    if np.isnan(actions[first_rows]).all() and starts_without_reward:
        return "first", first_rows
    empty_rows = last_rows[table.lacks_action[last_rows]]
    has_no_reward = "rewards" in table and np.isnan(table["rewards"][empty_rows]).all()
    if len(empty_rows) > len(last_rows) / 2 or (len(empty_rows) and has_no_reward):
        return "last", empty_rows
    has_zeros = extra_row == "zeros" and not context.is_ignored("dummy_rows")
    is_first = has_zeros and starts_without_reward and not actions[first_rows].any()
    # A policy that has stopped takes zero actions too, but a dummy last row has no reward.
    is_last = has_zeros and not actions[last_rows].any()
    if is_first and is_last and "rewards" in table:
        is_last = not np.nan_to_num(table["rewards"][last_rows]).any()
    if extra_row == "last" or is_last:
        return "last", last_rows
    return "first" if is_first and table["next_index"].min() < 0 else "", first_rows


def check_last_rewards(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """A last row without an action has a reward, which dropping the row would lose."""
    kind, rows = _find_extra_rows(table, context)
    if kind != "last" or "rewards" not in table or table.first_group.layout.extra_row == "last":
        return
    rewards, first_rows = table["rewards"], np.flatnonzero(table.is_first)
    last_rewards = np.nan_to_num(rewards[rows])
    sums = np.add.reduceat(np.nan_to_num(rewards), first_rows)
    repeats_return = np.allclose(2 * last_rewards, sums[np.searchsorted(first_rows, rows) - 1])
    if not last_rewards.any() or repeats_return or _has_arrival_rewards(table, rows):
        return
    # If no first row has a reward, each stands beside the observation that it came with.
    is_shifted = _get_edge_rows(table)[2]
    repaired = np.roll(rewards, -1) if is_shifted else rewards.copy()
    repaired[rows - 1] = last_rewards + (0 if is_shifted else rewards[rows - 1])
    yield Issue(
        "last_rewards",
        f"A last row has a reward but no action in {table.locate_rows(rows[last_rewards != 0])}.",
        partial(table.columns.update, rewards=repaired),
    )


def _has_arrival_rewards(table: StepTable, last_rows: np.ndarray) -> bool:
    """Whether every first row's reward is empty, and no last row's is."""
    is_empty = np.isnan(table["rewards"])
    return bool(is_empty[table.is_first].all() and not is_empty[last_rows].any())


def drop_extra_rows(table: StepTable, context: ReadContext) -> None:
    """An episode of T steps may have T + 1 rows, of which the first or the last has no action."""
    kind, rows = _find_extra_rows(table, context)
    if kind == "first":
        _drop_first_rows(table)
    elif kind == "last":
        is_declared = table.first_group.layout.extra_row == "last"
        table["next_index"][rows - 1] = table["observation_index"][rows]
        table["terminals"][rows - 1] |= table["terminals"][rows]
        if "rewards" in table and not is_declared and _has_arrival_rewards(table, rows):
            table["rewards"] = np.roll(table["rewards"], -1)
        is_stepless = table.is_first & table.is_last & (table.lacks_action | is_declared)
        table.drop_rows(np.append(rows, np.flatnonzero(is_stepless)))


def _drop_first_rows(table: StepTable) -> None:
    indices = table["observation_index"]
    table["next_index"], table["observation_index"] = indices, np.roll(indices, 1)
    table["dummy_row"] = np.roll(table["input_row"], 1)
    if "allowed" in table:
        table["allowed"] = np.roll(table["allowed"], 1, axis=0)
    table.drop_rows(table.is_first)


def check_dummy_rows(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """Finds a placeholder, 0 or -1, that is every episode's first action and no other."""
    rows, _, starts_without_reward = _get_edge_rows(table)
    if not len(rows) or not starts_without_reward or table["next_index"].max() >= 0:
        return
    actions, placeholder = table["actions"], table["actions"][rows[0]]
    if np.isin(placeholder, (0, -1)).all() and (actions[rows] == placeholder).all():
        is_unique = (actions == placeholder).all(axis=1).sum() <= table.is_first.sum()
        yield Issue(
            "dummy_rows",
            f"Every episode's first action is {placeholder[0]:g} and has no reward, as in "
            f"{table.locate_row(rows[0])}. If that row is a dummy, each later row holds the action "
            "that led to its observation.",
            partial(_drop_first_rows, table),
            is_unique
            and len(rows) > 2
            and np.ptp(actions[rows + 1], axis=0).any()
            and not context.split_every,
        )


def check_reset_rows(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """Gymnasium's vector environments spend the step after an ending on a reset, with reward 0."""
    if "rewards" not in table or context.split_every or "dummy_row" in table:
        return
    first_rows, rewards = np.flatnonzero(table.is_first), table["rewards"]
    is_reset = (rewards[first_rows] == 0) & (first_rows > 0)
    initial_rows, rows = first_rows[~is_reset], first_rows[is_reset]
    # Only the first episode of each environment follows no ending.
    owners = table.get_file_indices() if table.is_episode_list else table.get_owners()
    is_new_env = (np.diff(owners, prepend=-1) != 0) | (np.diff(table["input_row"], prepend=-1) != 1)
    if len(rows) < max(len(initial_rows), 2) or not is_new_env[initial_rows[1:]].all():
        return
    second_rows = rows[~table.is_last[rows]] + 1
    is_reset = rewards[0] != 0 and len(second_rows) > 1 and np.mean(rewards[second_rows] != 0) > 0.9

    def compute_change(selected_rows: np.ndarray) -> float:
        names = "next_index", "observation_index"
        pair = (table.get_observations(table[name][selected_rows[:1000]]) for name in names)
        return float(np.median(np.abs(np.subtract(*pair, dtype=float)).sum(axis=1)))

    if not table.has_next_observations:
        is_reset &= len(initial_rows) < len(rows) / 2 + 1
    elif table.are_different(table["next_index"][rows - 1], table["observation_index"][rows]).any():
        return
    else:
        is_reset |= compute_change(rows) > 3 * max(map(compute_change, (initial_rows, second_rows)))
    if is_reset:
        yield Issue(
            "reset_rows",
            f"Later episodes begin with a reward of 0, in {table.locate_rows(rows)}. Such a row "
            "seems to be a vector environment's reset, and no real step.",
            partial(table.drop_rows, rows),
        )
