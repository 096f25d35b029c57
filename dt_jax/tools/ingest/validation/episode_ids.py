"""One episode under two ids, and two episodes under one."""

import collections
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from dt_jax.common.schema import normalize_category
from dt_jax.data.column_names import get_natural_sort_key
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import StepTable
from dt_jax.tools.ingest.validation.clocks import GAP, compute_relative_intervals


def _normalize_id(name: str) -> Any:
    """Returns the same key for "1" and "1.0", and for "Day 1" and "day_1"."""
    if re.fullmatch(r"[-+]?[0-9]+([.,][0-9]*)?([eE][-+]?[0-9]{1,3})?", name):
        return Decimal(name.replace(",", "."))
    tokens = get_natural_sort_key(re.sub(r"</?\w+>|&nbsp;", "", normalize_category(name).lower()))
    return tuple(
        re.sub(r"[\W_]", "", token) if isinstance(token, str) else token for token in tokens
    )


def check_spellings(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """Two spellings may be one id if together they have each step or time once, with no gap."""
    if "episode" not in table or table.is_episode_list:
        return
    by_key = collections.defaultdict(list)
    counts = np.bincount(table["episode"], minlength=len(table.ids))
    for code in np.flatnonzero(counts):
        by_key[_normalize_id(table.ids[code])].append(code)
    if not (variants := [codes for codes in by_key.values() if len(codes) > 1]):
        return
    clock = table.columns.get("clock", table["input_row"])
    clocks = np.split(clock[np.argsort(table["episode"], kind="stable")], counts.cumsum())

    def merge_ids(codes: list[Any]) -> None:
        # The spelling that remains determines the episode's position among the others.
        ranks = [clocks[code].min() if table.has_step_numbers else -counts[code] for code in codes]
        is_variant = np.isin(table["episode"], codes)
        table["episode"] = np.where(is_variant, codes[np.argmin(ranks)], table["episode"])

    for codes in variants:
        intervals = np.diff(np.sort(np.concatenate([clocks[code] for code in codes])))
        if intervals.all():
            row = table.locate_row(table["episode"] == codes[1])
            yield Issue(
                "spellings",
                f"The id in {row} and {table.ids[codes[0]]!r} differ only in spelling.",
                partial(merge_ids, codes),
                is_specific=intervals.max() <= GAP * np.median(intervals),
            )


def _find_seams(table: StepTable, context: ReadContext) -> np.ndarray:
    """Returns a mask [N] of the rows whose id returns in a later file, or after other ids."""
    is_exempt = table.is_episode_list or context.split_every or table.has_step_numbers
    if is_exempt or "episode" not in table:
        return np.zeros(len(table), bool)
    is_inner, is_jump = ~table.is_last[:-1], np.abs(np.diff(table["input_row"])) != 1
    is_interleaved = (is_jump & is_inner).sum() > is_inner.sum() / 3
    is_seam = (np.diff(table.get_file_indices()) != 0) | (is_jump & ~is_interleaved)
    return np.append(is_inner & is_seam, False)


def split_at_reused_ids(table: StepTable, context: ReadContext) -> None:
    """An id that returns after a flag has ended its episode begins a new one."""
    is_end = _find_seams(table, context) & table.get_flag_mask()
    if is_end.any() and not context.is_ignored("shared_ids"):
        table.split_groups(is_end)


def check_shared_ids(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    is_flagged = table.get_flag_mask()
    is_seam = _find_seams(table, context) & ~is_flagged
    if not is_seam.any() or table.has_next_observations or is_flagged[table.is_last].all():
        return
    if "clock" in table:
        intervals = np.diff(table["clock"])[~table.is_last[:-1]]
        is_even = np.isclose(intervals, np.median(intervals), rtol=0.1).mean() > 0.6
        is_seam &= is_even & (compute_relative_intervals(table) > GAP)
    elif len(table.ids) > 1:
        is_seam &= np.abs(np.diff(table["input_row"], append=0)) != 1
    if is_seam.any():
        yield Issue(
            "shared_ids",
            (
                f"The id of {table.locate_row(is_seam)} comes back after a break, in "
                f"{table.locate_row(is_seam.argmax() + 1)}. Its episode continues, or the id is "
                "reused."
            ),
            partial(table.split_groups, is_seam),
        )


def check_split_episodes(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """Finds an episode that begins where another stopped, though most begin at the first step."""
    if not table.has_step_numbers or "episode" not in table or table.is_episode_list:
        return
    steps, is_last, first_rows = table["clock"], table.is_last, np.flatnonzero(table.is_first)
    is_late = steps[first_rows] > steps[first_rows].min()
    stride = np.diff(steps)[~is_last[:-1]].min(initial=np.inf)
    stops = steps[is_last & ~table.get_flag_mask()]
    rows = first_rows[is_late & np.isin(steps[first_rows] - stride, stops)]
    if len(rows) and is_late.mean() < 0.5:
        yield Issue(
            "split_episodes",
            (
                f"An episode begins at step {steps[rows[0]]:.15g}, in {table.locate_row(rows[0])}, "
                "just after another one stops. If they are one episode, give them one id."
            ),
        )
