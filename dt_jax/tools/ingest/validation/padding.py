"""Rows that fill episodes up to one length."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from dt_jax.data.column_names import normalize_name
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import StepTable

# Columns whose usual meaning is a padding mask, and those that are 0 on a real terminal step.
_PADDING_NAMES = ("attention_mask", "is_pad", "is_padding", "lengths", "seq_lens", "mask")
_CONTINUATION_NAMES = ("masks", "discount", "continue", "alive")


def _is_filler(table: StepTable, rows: np.ndarray) -> np.ndarray:
    """Returns which of `rows` hold only NaN, zeros, or one negative integer such as -1."""
    columns = [table[role][rows] for role in ("actions", "rewards") if role in table]
    observations = table.get_observations(table["observation_index"][rows])
    cells = np.nan_to_num(np.column_stack([*columns, observations]))
    minima = cells.min(axis=1, keepdims=True)
    return ((cells == 0) | (cells == minima) & (minima < 0) & (minima % 1 == 0)).all(axis=1)


def _get_block_length(is_padding: np.ndarray) -> int:
    """Returns the largest length whose multiples end every run of padding, or 0 for one run."""
    return int(np.gcd.reduce(np.flatnonzero(is_padding[:-1] & ~is_padding[1:]) + 1))


def _is_at_edges(table: StepTable, is_padding: np.ndarray) -> bool:
    """Whether the rows are only at the start or only at the end of each episode."""
    if "episode" not in table:
        return _get_block_length(is_padding) not in (1, 2)
    changes = np.diff(is_padding.astype(np.int8))[np.diff(table["episode"]) == 0]
    return not ((changes > 0).any() and (changes < 0).any())


def _drop_padding(table: StepTable, is_padding: np.ndarray) -> None:
    if "episode" not in table:  # each run of it ends a block of one length
        length = _get_block_length(is_padding) or len(table)
        table.split_groups(is_padding | (np.arange(1, len(table) + 1) % length == 0) & (length > 2))
    table.drop_rows(is_padding)


def _get_mask_column(table: StepTable) -> tuple[np.ndarray, str]:
    """Returns the rows that a mask or the lengths exclude, and that column's name."""
    roles = table.first_group.roles
    if "is_padding" in table:
        names = roles.get("is_padding") or roles.get("episode_lengths") or ["is_padding"]
        return table["is_padding"], normalize_name(names[0])
    if "masks" in table:
        return ~table["masks"], normalize_name(roles["masks"][0])
    return np.zeros(len(table), bool), ""


def drop_masked_padding(table: StepTable, context: ReadContext) -> None:
    """Drops the rows at the edges of episodes that are empty, or that a padding mask excludes."""
    if context.is_ignored("padding"):
        return
    is_padding, name = _get_mask_column(table)
    if is_padding.any() and _is_at_edges(table, is_padding):
        # A continuation mask is 0 on at most one row of an episode.
        has_run = (is_padding[1:] & is_padding[:-1]).any()
        is_continuation = name.startswith(_CONTINUATION_NAMES) or name == "mask"
        is_declared = table.is_episode_list and name.endswith(_PADDING_NAMES)
        if (has_run or not is_continuation or table.is_continuous) and (
            (is_declared and (has_run or not is_continuation))
            or _is_filler(table, np.flatnonzero(is_padding)[:999]).all()
        ):
            _drop_padding(table, is_padding)
            table.columns.pop("is_padding" if "is_padding" in table else "masks")
            table["is_unpadded"] = np.ones(len(table), bool)
    elif table.is_episode_list and (is_empty := table.lacks_action).any():
        observations = table.get_observations(table["observation_index"][is_empty])
        is_empty[is_empty] = np.isnan(observations).all(axis=1)
        if is_empty.any() and _is_at_edges(table, is_empty):
            table.drop_rows(is_empty)


def check_padding(table: StepTable, context: ReadContext) -> Iterator[Issue]:
    """Finds episodes of one length whose edges look like padding, though no mask settles it."""
    if "is_unpadded" in table or context.is_ignored("padding"):
        return
    last_rows = np.flatnonzero(np.append(np.diff(table.get_owners()) != 0, True))
    length = last_rows[0] + 1
    has_one_length = len(last_rows) > 1 and length > 2 and (np.diff(last_rows) == length).all()
    is_padding, name = _get_mask_column(table)
    if is_padding.any() and table.is_episode_list and not name.startswith(_CONTINUATION_NAMES):
        is_specific = has_one_length and _is_at_edges(table, is_padding)
    elif has_one_length:
        is_padding, is_specific = _infer_padding(table, last_rows, length)
    else:
        return
    if is_padding.any():
        yield Issue(
            "padding",
            f"The episodes seem to be padded to one length, in {table.locate_rows(is_padding)}.",
            partial(_drop_padding, table, is_padding),
            is_specific,
        )


def _infer_padding(table: StepTable, last_rows: np.ndarray, length: int) -> tuple[np.ndarray, bool]:
    """Returns a mask [N] of filler or repeats at an edge, and whether real steps are unlikely."""
    is_flagged = table.get_flag_mask().reshape(-1, length)
    has_ended = np.maximum.accumulate(is_flagged, axis=1)
    follows_end = np.pad(has_ended[:, :-1], ((0, 0), (1, 0)))
    is_stacked = table.first_group.kind == "stacked"
    is_after_end = follows_end & (is_stacked and (is_flagged == has_ended).all())
    is_continuous = table.observations.shape[1] > 1 and table.is_continuous
    for edges, inward in ((last_rows, -1), (last_rows - length + 1, 1))[: 1 + is_continuous]:
        is_filler = _is_filler(table, edges)[:, None]
        is_repeated = table.are_equal(edges, edges + inward, "actions")[:, None]
        if not (is_repeated & (is_filler | (inward < 0))).any():
            continue
        is_equal = table.are_equal(np.arange(len(table)), edges.repeat(length), "actions")
        is_equal = is_equal.reshape(-1, length)
        is_run = np.minimum.accumulate(is_equal[:, ::inward], axis=1)[:, ::inward]
        is_later = follows_end | np.pad(is_run[:, :-1] & is_stacked, ((0, 0), (1, 0)))
        is_padding = is_run & (is_filler | is_later & (inward < 0)) & ~is_run.all(1, keepdims=True)
        # Such rows that occur within episodes too are real, as in a grid with a state 0.
        if np.ptp(is_padding.sum(axis=1)) and not (is_equal & ~is_run).any():
            is_unflagged_filler = is_padding & is_filler & ~is_flagged[:, -1:] & is_continuous
            is_specific = (is_padding & follows_end | is_unflagged_filler | is_after_end).any()
            return (is_padding | is_after_end).ravel(), is_specific
    return is_after_end.ravel(), True
