"""Rows that occur twice: within a table, or in an earlier source or batch."""

import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import StepTable
from dt_jax.tools.ingest.validation.row_order import compute_order

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class StepHistory:
    """The hashes of the timestamped steps that were read before the current table.

    A hash begins with its day, so only arrays that overlap in time are searched.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[np.ndarray, np.ndarray | Path]] = []

    def add_steps(self, sorted_hashes: np.ndarray, path: Path | None = None) -> None:
        """With the `path` of a file that holds them, the hashes are not kept in memory."""
        if len(sorted_hashes):
            bounds = sorted_hashes[[0, -1]] + np.array([0, 1], np.uint64)
            self._entries.append((bounds, path or sorted_hashes))

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        result, order = np.zeros(len(hashes), bool), np.argsort(hashes)
        for bounds, stored in self._entries:
            if len(rows := order[slice(*np.searchsorted(hashes, bounds, sorter=order))]):
                known = np.load(stored, "r") if isinstance(stored, Path) else stored
                result[rows] |= known[np.searchsorted(known, hashes[rows])] == hashes[rows]
        return result


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    bits = bits.astype(np.uint64) * _MULTIPLIER
    return (bits ^ (bits >> np.uint64(29))) * _MULTIPLIER


def hash_steps(table: StepTable, context: ReadContext) -> None:
    """Hashes each row's id, time and values, independently of the columns' order and type."""
    if context.history is None or not table.has_timestamps:
        return
    seconds = table["clock"].astype(float) / (1e9 if table.has_dates else 1)
    hashes = _mix_bits(seconds.view(np.uint64))
    if "episode" in table:
        hashes += _mix_bits(np.array([zlib.crc32(i.encode()) for i in table.ids]))[table["episode"]]
    for role, rows in (("actions", slice(None)), ("observations", table["observation_index"])):
        # A category's code depends on the order in which the text was read.
        for label, cells in zip(
            table.list_labels(role)[:16], table.get_values(role).T, strict=False
        ):
            if label not in context.vocabulary.columns:
                hashes += _mix_bits(np.nan_to_num(cells[rows]).astype(np.float32).view(np.uint32))
    days = (seconds // 86_400 % 2**15).astype(np.uint64)
    table["hash"] = days << np.uint64(49) | hashes >> np.uint64(15)


def check_overlaps(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """Exports often overlap. But episodes that merely share an id may begin with the same step."""
    has_ids = "episode" in table and "clock" in table
    if table.is_episode_list or not (table.has_timestamps or has_ids):
        return
    owners, clock = table.columns.get("episode", table["group"]), table["clock"]
    order = compute_order(owners, clock)
    repeats = np.flatnonzero((np.diff(clock[order]) == 0) & (np.diff(owners[order]) == 0))
    is_equal = table.are_equal(order[repeats], order[repeats + 1])
    rows = order[repeats + 1][is_equal & (table.has_timestamps or is_equal.all())]
    if "hash" in table:
        rows = np.union1d(rows, np.flatnonzero(context.history.contains(table["hash"])))
    if len(rows):
        message = "An earlier row has the same time or step, and the same values, as "
        yield Issue(
            "copies", f"{message}{table.locate_rows(rows)}.", partial(table.drop_rows, rows)
        )


def check_repeated_rows(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """A system at rest repeats its values too, so without a clock the repeat must be isolated."""
    actions, is_last, is_flagged = table["actions"], table.is_last, table.get_flag_mask()
    if "clock" in table:
        rows = np.flatnonzero((np.diff(table["clock"]) == 0) & ~is_flagged[:-1])
        rows = rows[~(is_last[rows] & (is_last[rows + 1] | ("episode" in table)))]
    else:
        rows = np.flatnonzero((actions[1:] == actions[:-1]).all(axis=1) & ~is_last[:-1])
        if table.has_next_observations:  # which tell a step that changed nothing from a duplicate
            rows = rows[table.find_discontinuities()[rows] & ~is_flagged[rows]]
        else:
            rows = rows[(actions[rows] % 1).any(axis=1)]
    if not len(rows := rows[table.are_equal(rows, rows + 1)]):
        return
    is_specific = context.episode_length != 1
    if "clock" not in table:
        indices, neighbors = table["observation_index"], np.r_[rows - 1, rows + 2] % len(table)
        is_isolated = table.are_different(indices[np.tile(rows, 2)], indices[neighbors]).all()
        if not is_isolated or len(rows) > max(len(table) // 100, 2):
            return
        is_specific = table.has_next_observations or not is_last[rows + 1].any()
    message = f"The previous row is repeated in {table.locate_rows(rows + 1)}."
    yield Issue("copies", message, partial(table.drop_rows, rows), is_specific)
