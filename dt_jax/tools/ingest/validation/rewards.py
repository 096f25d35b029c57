"""From a source's columns to each step's reward: sums, signs, and unlabelled steps."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from dt_jax.common.formatting import format_names
from dt_jax.data.column_names import normalize_name
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.reward_expression import CONSTANT, MINUS
from dt_jax.tools.ingest.parsing.step_table import StepTable

_COST_NAME = re.compile(
    r"(^|_)(cost|loss|losse|penalty|penaltie|expense|error|regret|downtime|waste|kosten)s?(_|\d|$)"
)
_MAX_INCOMPLETE_FRACTION = 0.1


def sum_terms(table: StepTable, context: ReadContext) -> None:
    if (terms := table.columns.pop("terms", None)) is None:
        return
    if "empty_rewards" in context.mend and (is_empty := np.isnan(terms)).any():
        context.resolve_issue(Issue("empty_rewards", f"{is_empty.sum():,} reward terms are empty."))
        terms = np.where(is_empty & ~is_empty.all(axis=1, keepdims=True), 0, terms)
    table["rewards"] = terms @ [table.first_group.weights[n] for n in table.list_labels("terms")]


def select_cells(table: StepTable, context: ReadContext) -> None:
    """Frees the observations of dropped rows, and rewards that are all empty or to be replaced."""
    table.compact()
    if "rewards" in table and (context.ignores_rewards or np.isnan(table["rewards"]).all()):
        del table.columns["rewards"]


def _is_negated(table: StepTable, context: ReadContext) -> bool:
    text = context.columns.rewards.strip()
    return text.startswith(tuple(MINUS)) and text != table.first_group.roles["rewards"][0]


def apply_sign(table: StepTable, context: ReadContext) -> None:
    """Applies the constant of a weighted sum, or the minus sign before a single column."""
    if "rewards" in table and (weights := table.first_group.weights):
        table["rewards"] = (table["rewards"] + weights.get(CONSTANT, 0)).astype(np.float32)
    elif "rewards" in table and _is_negated(table, context):
        table["rewards"] = 0 - table["rewards"]


def check_cost(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """A policy maximizes its reward, so a cost needs a minus sign."""
    if "rewards" not in table:
        return
    names = table.first_group.roles["rewards"]
    weights = table.first_group.weights or {names[0]: -1 if _is_negated(table, context) else 1}
    costs = [name for name in names if _COST_NAME.search(normalize_name(name))]
    if costs and min(weights.values()) > 0 and (table["rewards"] > weights.get(CONSTANT, 0)).any():
        hint = f" To minimize it, set data.columns.rewards to {'-' + names[0]!r}."
        yield Issue(
            "cost",
            f"The rewards add {format_names(costs)}, which a policy would maximize."
            + hint * (len(weights) == 1),
            partial(table.columns.update, rewards=0 - table["rewards"]),
        )


def mark_unlabelled(table: StepTable, context: ReadContext) -> None:
    """Marks each episode with no rewards at all, or as long a part of a stream, for learning."""
    if "rewards" not in table or not (is_empty := np.isnan(table["rewards"])).any():
        return
    groups, runs = table["group"], np.cumsum(table.is_first | (is_empty != np.roll(is_empty, 1)))
    min_lengths = np.minimum(np.bincount(groups)[groups], context.split_every or len(table))
    is_unlabelled = is_empty & (np.bincount(runs)[runs] >= min_lengths)
    # If empty cells are common among the labelled steps too, they may well stand for 0.
    is_incomplete = is_empty & ~is_unlabelled
    if not context.split_every:
        is_incomplete = np.isin(groups, groups[is_incomplete])
    max_count = _MAX_INCOMPLETE_FRACTION * (~is_unlabelled).sum()
    if is_unlabelled.any() and is_incomplete.sum() < max_count:
        table["rewards"] = np.where(is_unlabelled, 0, table["rewards"])
        table["labelled"] = ~is_unlabelled
