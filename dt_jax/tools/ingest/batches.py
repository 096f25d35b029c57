"""A source that is parsed one batch of rows at a time, so that it need never be in memory whole.

An episode may continue past the end of a batch. Any that has a row near that end therefore stays
pending, and its rows begin the next batch.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dt_jax.common.errors import prefix_errors
from dt_jax.data import segments
from dt_jax.data.episodes import Episodes, select_episodes
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.array_conversion import as_column, get_shape
from dt_jax.tools.ingest.parsing.array_groups import ArrayGroup
from dt_jax.tools.ingest.parsing.build_table import build_step_table, estimate_bytes, to_row_mask
from dt_jax.tools.ingest.parsing.categories import Vocabulary
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import NoStepsError, StepTable
from dt_jax.tools.ingest.pipeline import build_episodes

BATCH_BYTES = 2**27
_ROW_BYTES = 100  # that the checks take, beside the arrays
_CHUNKS_PER_BATCH = 8  # of one file's rows
Position = tuple[int, int]  # the index of a unit, and that of a chunk within it
Batch = tuple[Episodes, np.ndarray]  # with the hashes of its steps, if they have timestamps


class Unit(NamedTuple):
    """As much of a source as is opened at once: a file, some small tables, or a part of either."""

    read_groups: Callable[[], Iterable[list[ArrayGroup]]]
    name: str
    first_row: int = 0  # of its file


@dataclass
class ResumeCursor:
    """All that reading needs to continue as if it had never stopped."""

    last: Position = (-1, 0)
    pending: dict[Position, np.ndarray] = field(default_factory=dict)  # row numbers in their files
    # By id, the clock at which an earlier batch's episode began, and whether a flag ended it.
    starts: dict[str, tuple[float, bool]] = field(default_factory=dict)
    # The index among the pending rows of each stream's first, and its forward-filled observation.
    fill_values: list[tuple[int, list[float]]] = field(default_factory=list)
    vocabulary: Vocabulary = field(default_factory=Vocabulary)


class _GroupChunk(NamedTuple):
    position: Position
    group: ArrayGroup  # of one file, in memory
    row_numbers: np.ndarray  # in that file

    @property
    def file(self) -> str:
        return self.group.files[0][0]

    @property
    def size_bytes(self) -> int:
        return estimate_bytes(self.group) + _ROW_BYTES * len(self.row_numbers)

    def select_rows(self, mask: np.ndarray) -> "_GroupChunk":
        group = self.group if mask.all() else _load_rows(self.group, np.flatnonzero(mask))
        return _GroupChunk(self.position, group, self.row_numbers[mask])


def read_batches(
    units: Sequence[Unit], context: ReadContext, cursor: ResumeCursor
) -> Iterator[Batch]:
    """Yields the episodes that follow `cursor`, which is first moved past each batch."""
    chunks: list[_GroupChunk] = []
    context.vocabulary, pending_bytes, new_bytes = cursor.vocabulary, 0, 0
    for chunk, lookahead in _with_lookahead(_iterate_chunks(units, cursor)):
        chunks.append(chunk)
        if chunk.position <= cursor.last:
            pending_bytes += chunk.size_bytes
            continue
        new_bytes += chunk.size_bytes
        if lookahead and new_bytes < max(BATCH_BYTES, pending_bytes):
            continue
        may_continue = bool(lookahead) and _may_continue(chunk, lookahead[0])
        # A last batch of a few rows would be too small for the checks.
        is_near_end = sum(later.size_bytes for later in lookahead) < BATCH_BYTES / 4
        if lookahead and (is_near_end or (may_continue and not _is_splittable(chunk.group))):
            continue
        files, batch = " to ".join(dict.fromkeys([chunks[0].file, chunk.file])), None
        with prefix_errors(f"In {files}" * bool(lookahead or cursor.last[0] >= 0)):
            parsed_chunks, chunks = chunks, []
            with contextlib.suppress(NoStepsError):  # they were all duplicates
                batch, chunks = _parse_finished(parsed_chunks, context, cursor, may_continue)
        cursor.last, cursor.pending = chunk.position, {c.position: c.row_numbers for c in chunks}
        pending_bytes, new_bytes = sum(pending.size_bytes for pending in chunks), 0
        if batch is not None:
            yield batch


def _with_lookahead(
    chunks: Iterator[_GroupChunk],
) -> Iterator[tuple[_GroupChunk, Sequence[_GroupChunk]]]:
    """Yields each chunk with a quarter of a batch of those after it, or with all that remain."""
    queue, size_bytes = collections.deque[_GroupChunk](), 0
    for chunk in chunks:
        queue.append(chunk)
        size_bytes += chunk.size_bytes
        while size_bytes - queue[0].size_bytes >= BATCH_BYTES / 4:
            size_bytes -= queue[0].size_bytes
            yield queue.popleft(), queue
    while queue:
        yield queue.popleft(), queue


def _may_continue(chunk: _GroupChunk, next_chunk: _GroupChunk) -> bool:
    if chunk.group.is_episode and "episode" not in chunk.group.roles:
        return False
    return chunk.group.kind == "log" or chunk.file == next_chunk.file


def _iterate_chunks(units: Sequence[Unit], cursor: ResumeCursor) -> Iterator[_GroupChunk]:
    """Yields the pending chunks, and all that follow the last."""
    last, pending = cursor.last, cursor.pending
    for unit_index in range(max(min([last, *pending])[0], 0), len(units)):
        unit = units[unit_index]
        groups = itertools.chain.from_iterable(unit.read_groups())
        spans = (span for group in groups for span in _iterate_spans(group))
        for index, (group, file, first, rows) in enumerate(spans):
            if (position := (unit_index, index)) <= last and position not in pending:
                continue
            group = _load_rows(group, rows)._replace(files=((file or unit.name, 0),))
            numbers = unit.first_row + first + np.arange(_count_rows(group))
            chunk = _GroupChunk(position, group, numbers)
            yield chunk.select_rows(np.isin(numbers, pending.get(position, numbers)))


def _iterate_spans(group: ArrayGroup) -> Iterator[tuple[ArrayGroup, str, int, slice | None]]:
    """Yields each chunk's group, its file, its first row there, and its rows of the group."""
    count, arrays = _count_rows(group), dict(group.arrays)
    for role in group.roles.keys() & {"episode_ends", "episode_starts"}:
        name = group.roles[role][0]  # row indices would not hold for a chunk
        if group.kind == "file" and count and get_shape(arrays[name])[:1] not in ((), (count,)):
            arrays[name] = to_row_mask(as_column(arrays[name], name), role, name, count)
    if not (count and _is_splittable(group := group._replace(arrays=arrays))):
        yield group, group.files[0][0], 0, None
        return
    row_bytes = estimate_bytes(group) / count + _ROW_BYTES
    step = (
        count if group.kind == "log" else max(int(BATCH_BYTES / _CHUNKS_PER_BATCH / row_bytes), 1)
    )
    for (file, start), (_, end) in itertools.pairwise([*group.files, ("", count)]):
        for first in range(start, end, step):
            yield group, file, first - start, slice(first, min(first + step, end))


def _count_rows(group: ArrayGroup) -> int:
    return sum(get_shape(group.arrays[group.roles["actions"][0]])[:1])


def _is_splittable(group: ArrayGroup) -> bool:
    """Whether every array has one entry for each row."""
    return not group.is_episode and len({get_shape(a)[:1] for a in group.arrays.values()}) == 1


def _load_rows(group: ArrayGroup, rows: slice | np.ndarray | None) -> ArrayGroup:
    """Reads `rows` into memory, or with None makes a copy that parsing may consume."""

    def load_array(values: Any) -> Any:
        if rows is None:
            return np.array(values) if hasattr(values, "shape") else values
        if isinstance(values, list | tuple):
            return [values[row] for row in np.arange(len(values))[rows]]
        return (np.asarray(values) if hasattr(values, "iloc") else values)[rows]

    return group._replace(arrays={name: load_array(a) for name, a in group.arrays.items()})


def _parse_chunks(
    chunks: list[_GroupChunk], context: ReadContext, fill_values: list[tuple[int, list[float]]]
) -> tuple[Episodes, StepTable, np.ndarray]:
    """Returns the episodes, the table of their steps, and the id of each input row."""
    table = build_step_table(([_load_rows(chunk.group, None)] for chunk in chunks), context)
    table.row_numbers = np.concatenate([chunk.row_numbers for chunk in chunks])
    ids = table.columns.get("episode", table["group"]).copy()
    for row, observation in fill_values:
        table.observations[row] = observation
    has_rewards = "rewards" in table and not context.ignores_rewards
    episodes = build_episodes(table, context)
    if has_rewards and "empty_rewards" in context.mend and episodes.rewards is None:
        episodes = replace(episodes, rewards=np.zeros(episodes.steps, np.float32))
    return episodes, table, ids


def _parse_finished(
    chunks: list[_GroupChunk], context: ReadContext, cursor: ResumeCursor, may_continue: bool
) -> tuple[Batch | None, list[_GroupChunk]]:
    """Returns the episodes that cannot continue in the next batch, and the others' rows.

    A trial parse finds those. An episode that the batch truncates would mislead the checks on last
    rows, so the finished episodes are then parsed alone.
    """
    length, pending, fill_values = context.split_every, [], cursor.fill_values
    if may_continue:
        trial = replace(context, notes=[*context.notes], warnings=[])
        episodes, table, ids = _parse_chunks(chunks, trial, fill_values)
        edges = np.cumsum([0, *(len(chunk.row_numbers) for chunk in chunks)])
        tail, are_segments = min(edges[-2], int(0.9 * edges[-1])), False
        is_pending = _find_pending_rows(table, ids, episodes.starts, tail)
        # Only a stream's first segment has its dummy row, so such a stream cannot be split here.
        if length and is_pending.mean() > 0.5 and "dummy_row" not in table:
            episodes, are_segments = segments.split_streams(episodes, length), True
            is_pending = _find_pending_rows(table, ids, episodes.starts, tail)
        is_step_pending = is_pending[table["input_row"]]
        is_finished = ~is_step_pending[episodes.starts]
        pairs = list(zip(chunks, np.split(is_pending, edges[1:-1]), strict=True))
        split_groups = (chunk.group for chunk, mask in pairs if mask.any() and not mask.all())
        if not (is_finished.any() and all(map(_is_splittable, split_groups))):
            return None, chunks
        pending = [chunk.select_rows(mask) for chunk, mask in pairs if mask.any()]
        cursor.fill_values = []
        if length and context.fills_empty_cells and "dummy_row" not in table:
            steps = np.flatnonzero(
                is_step_pending & (table.is_first | ~np.roll(is_step_pending, 1))
            )
            rows = (is_pending.cumsum() - 1)[table["input_row"][steps]].tolist()
            cursor.fill_values = list(zip(rows, table.observations[steps].tolist(), strict=True))
        if are_segments:
            hashes = table["hash"][~is_step_pending] if "hash" in table else np.zeros(0, np.uint64)
            return (select_episodes(episodes, is_finished), hashes), pending
        del episodes, table
        chunks = [chunk.select_rows(~mask) for chunk, mask in pairs if not mask.all()]
        rows = (~is_pending).cumsum() - 1
        fill_values = [(rows[row], values) for row, values in fill_values if not is_pending[row]]
    else:
        cursor.fill_values = []
    episodes, table, _ = _parse_chunks(chunks, context, fill_values)
    if "episode" in table and not (table.is_episode_list or length):
        context.resolve_issues(_check_returning_ids(table, episodes, cursor))
    episodes = segments.split_streams(episodes, length) if length else episodes
    return (episodes, table.columns.get("hash", np.zeros(0, np.uint64))), pending


def _find_pending_rows(
    table: StepTable, ids: np.ndarray, starts: np.ndarray, tail: int
) -> np.ndarray:
    """Returns a mask of the input rows whose episode has a row from `tail` on.

    The episodes begin at the steps `starts`. A row that was no step goes with the last step before
    it under its id.
    """
    owners, lengths = np.full(len(ids), -1), np.diff(starts, append=len(table))
    for name in filter(table.has_any, ("dummy_row", "input_row")):
        owners[table[name]] = np.repeat(np.arange(len(lengths)), lengths)
    order = np.argsort(ids, kind="stable")
    is_known = (owners[order] >= 0) | (np.diff(ids[order], prepend=-2) != 0)
    owners[order] = owners[order][np.maximum.accumulate(is_known * np.arange(len(ids)))]
    is_pending = np.where(owners < 0, np.arange(len(ids)) >= tail, np.isin(owners, owners[tail:]))
    # Interleaved environments without ids are told apart by their rows' positions, which must stay.
    return is_pending | ("episode" not in table and not is_pending[is_pending.argmax() :].all())


def _check_returning_ids(
    table: StepTable, episodes: Episodes, cursor: ResumeCursor
) -> Iterator[Issue]:
    """An id may return for a new episode, but not to continue one of an earlier batch."""
    rows, starts = episodes.starts, {}
    clocks = table["clock"][rows] if "clock" in table else np.full(len(rows), np.nan)
    are_flagged = table.get_flag_mask()[episodes.last_indices]
    for row, clock, is_flagged in zip(rows, clocks.tolist(), are_flagged.tolist(), strict=True):
        key = table.get_episode_name(row)
        key += f" of {table.find_location(row).file}" * (table.first_group.kind != "log")
        earlier_clock, has_ended = cursor.starts.get(key, (clock, True))
        if clock != earlier_clock and (clock < earlier_clock or not has_ended):
            yield Issue(
                "split_episodes",
                f"The id in {table.locate_row(row)} also has rows much earlier, and the data is "
                "read one batch at a time. Sort the rows by episode, or by time.",
            )
        starts[key] = clock, is_flagged
    cursor.starts |= starts
