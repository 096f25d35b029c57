"""Empty cells. One is filled, or its step dropped, only as a config key specifies."""

from collections import Counter

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import StepTable

_MAX_DROPPED_FRACTION = 0.1  # of the rows, which have no observation or action to fill from


def fill_actions_and_rewards(table: StepTable, context: ReadContext) -> None:
    # Release 0.1.0 filled every cell, and its runs have data.keep=all.
    fills_all = context.fills_empty_cells and context.is_ignored("empty_cells")
    for role in filter(table.has_any, ("actions", "rewards")):
        if not (is_empty := np.isnan(table[role])).any():
            continue
        if role == "rewards" and "empty_rewards" in context.mend:
            context.resolve_issue(Issue("empty_rewards", f"{is_empty.sum():,} rewards are empty."))
            table[role] = np.where(is_empty, 0, table[role])
        elif f"empty_{role}" in context.mend or fills_all:
            _fill_forward(table, role, context)


def drop_incomplete_steps(table: StepTable, context: ReadContext) -> None:
    """A stream loses a step that has no action or no reward, and an episode all its steps."""
    for role, condition in (
        ("actions", "If an action holds until the next is logged"),
        ("rewards", "If an empty cell means a reward of 0"),
    ):
        if role in table and (is_empty := np.isnan(table.get_values(role))).any():
            is_dropped = is_empty.any(axis=1)
            if not context.split_every:
                is_dropped = np.isin(table["group"], table["group"][is_dropped])
            hint = f"{condition}, add {context.format_flag('mend', f'empty_{role}')}."
            _drop_steps(table, context, role, is_dropped, hint)


def fill_observations(table: StepTable, context: ReadContext) -> None:
    """Fills from the last value in the same episode or stream. Steps before the first have none."""
    table.compact()
    if table.observations.dtype.kind != "f" or not np.isnan(table.observations.min()):
        return
    hint = "To use the last known value, add --config.data.missing=previous."
    if context.fills_empty_cells:
        _fill_forward(table, "observations", context)
        hint = "No earlier value is known, so leave out that column, or give its first value."
    if (is_empty := np.isnan(table.observations).any(axis=1)).any():
        _drop_steps(table, context, "observations", is_empty, hint)
        table.compact()


def _drop_steps(
    table: StepTable, context: ReadContext, role: str, is_dropped: np.ndarray, hint: str
) -> None:
    """Drops the rows `is_dropped` [N], or raises `UserError` if no config key allows that."""
    is_empty = np.isnan(table.get_values(role))
    row, column = np.argwhere(is_empty)[0]
    message = (
        f"{role} hold NaN or an empty cell at episode {table.get_episode_name(row)}, step "
        f"{(table['group'][:row] == table['group'][row]).sum()}, in "
        f"{table.list_labels(role)[column]}. See {table.locate_row(row)}."
    )
    # A row with a usable observation and action is dropped only under data.mend.
    are_unusable = role != "rewards" and is_empty.any(axis=1)[is_dropped].all()
    is_allowed = context.fills_empty_cells and are_unusable
    is_allowed &= is_dropped.mean() <= _MAX_DROPPED_FRACTION
    if is_dropped.all() or not (is_allowed or "empty_cells" in context.mend):
        flag = context.format_flag("mend", "empty_cells")
        alternative = f" To drop {is_dropped.sum():,} steps, add {flag}."
        raise UserError(f"{message} {hint}" + alternative * (not is_dropped.all()))
    context.warnings.append(
        f"{message} We drop the steps that cannot be filled, {is_dropped.sum():,} in all."
    )
    if context.split_every and "clock" not in table:  # so that they leave a gap
        table["clock"] = np.arange(len(table), dtype=float)
    table.drop_rows(is_dropped)


def _fill_forward(table: StepTable, role: str, context: ReadContext) -> None:
    values, groups, rows = np.array(table.get_values(role)), table["group"], np.arange(len(table))
    counts, labels = Counter[str](), table.list_labels(role)
    for column in np.flatnonzero(np.isnan(values).any(axis=0)):
        cells = values[:, column]
        is_empty = np.isnan(cells)
        sources = np.maximum.accumulate(np.where(is_empty, 0, rows))
        if context.is_ignored("empty_cells"):  # the first value then fills the cells before it too
            later = np.minimum.accumulate(np.where(is_empty, rows[-1], rows)[::-1])[::-1]
            sources = np.where(is_empty[sources] | (groups[sources] != groups), later, sources)
        cells[:] = np.where(groups[sources] == groups, cells[sources], np.nan)
        counts[labels[column]] += int(is_empty.sum() - np.isnan(cells).sum())
    table.set_values(role, values)
    if counts.total():
        details = ", ".join(f"{count:,} in {label}" for label, count in counts.most_common(10))
        context.notes.append(
            f"Filled {counts.total():,} empty cells with the last known value: {details}."
        )
