"""Reads the array groups of a source into one table of rows."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from dt_jax.common.errors import UserError, prefix_errors
from dt_jax.data.column_names import VECTOR_ROLES, get_natural_sort_key
from dt_jax.data.episodes import concatenate_and_clear, split_into_chunks
from dt_jax.data.memory_limit import check_memory_limit
from dt_jax.tools.ingest.parsing.array_conversion import (
    VectorLayout,
    as_column,
    as_vectors,
    get_shape,
    join_columns,
    read_vectors,
    require_equal_rows,
)
from dt_jax.tools.ingest.parsing.array_groups import ArrayGroup, GroupKind
from dt_jax.tools.ingest.parsing.categories import TextColumn, clear_na_values
from dt_jax.tools.ingest.parsing.column_roles import WEAK_ROLES
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import FLAGS, Location, StepTable

Chunk = dict[str, Any]  # one group's columns, by their name in the table


def build_step_table(batches: Iterable[list[ArrayGroup]], context: ReadContext) -> StepTable:
    """Reads one batch of groups at a time, once its size is known to fit in memory."""
    chunks, locations, ids = list[Chunk](), list[Location](), dict[str, int]()
    row_count, size_bytes, first = 0, 0, None
    for groups in batches:
        size_bytes += sum(map(estimate_bytes, groups))
        dtype = getattr(groups[0].arrays[groups[0].roles["observations"][0]], "dtype", None)
        check_memory_limit(row_count, size_bytes, is_image=dtype == np.uint8)
        for group in groups:
            file = group.files[0][0] * (len(group.files) == 1)
            with (
                prefix_errors(file and f"In {file}"),
                prefix_errors(group.episode and f"Episode {group.episode}"),
            ):
                chunk, layout = _read_group(group, context, ids)
                description = layout.describe() + ", in a list of episodes" * group.is_episode
                first = first or (group, layout, description)
                if "rewards" in chunk and "rewards" not in first[0].roles:
                    roles = first[0].roles | {"rewards": group.roles["rewards"]}
                    first = first[0]._replace(roles=roles), *first[1:]
                if description != first[2]:
                    raise UserError(f"It has {description}; the first has {first[2]}.")
            locations += [Location(row_count + i, name, group.episode) for name, i in group.files]
            row_count += len(chunk["actions"])
            chunks.append(chunk)
    assert first is not None
    return _join_chunks(chunks, first[0], first[1], list(ids), locations)


def estimate_bytes(group: ArrayGroup) -> int:
    """Next observations are not counted, since few but each episode's last are kept."""
    roles = group.roles.keys() - {"next_observations"}
    arrays = (group.arrays[name] for role in roles for name in group.roles[role])
    typed_arrays = (array for array in arrays if hasattr(array, "dtype"))
    return sum(math.prod(a.shape) * getattr(a.dtype, "itemsize", 8) for a in typed_arrays)


def _read_group(
    group: ArrayGroup, context: ReadContext, ids: dict[str, int]
) -> tuple[Chunk, VectorLayout]:
    arrays, roles = group.arrays, group.roles
    for name in (name for role in (*VECTOR_ROLES, "rewards") for name in roles.get(role, ())):
        _require_rows(arrays[name], name)
        if context.na_values:
            arrays[name] = clear_na_values(arrays[name], context.na_values)
    if not len(arrays[roles["actions"][0]]):
        raise UserError("It holds no steps.")
    terms = {n: as_column(arrays[n], n)[:, None] for n in roles["rewards"]} if group.weights else {}
    observations, actions, layout = read_vectors(arrays, roles, context.vocabulary)
    count, chunk = len(actions), {"actions": actions}
    for role in roles.keys() - set(VECTOR_ROLES):
        name = roles[role][0]
        if group.is_episode and role == "time" and "episode" not in roles:
            continue  # the list gives the order
        if role == "rewards" and terms:
            chunk["terms"] = join_columns(terms).astype(float)
            chunk["rewards"] = chunk["terms"] @ [group.weights[name] for name in terms]
        elif role == "allowed":
            masks = join_columns({n: as_vectors(arrays.pop(n), n)[0] for n in roles[role]})
            chunk[role] = masks[: count if group.is_episode and len(masks) == count + 1 else None]
        elif role in WEAK_ROLES:
            chunk |= _read_optional_column(role, arrays.pop(name), count, group.kind)
        else:
            chunk |= _read_column(role, arrays.pop(name), name, count, ids, group.is_episode)
    counts = {role: len(values) for role, values in chunk.items() if role != "has_dates"}
    for role, size in (("observations", len(observations)), ("rewards", counts.get("rewards"))):
        if group.is_episode and size not in (None, count, count + (role == "observations")):
            raise UserError(f"It has {size} {role} for {count} actions.")
    next_arrays = {name: arrays.pop(name) for name in roles.get("next_observations", ())}
    result: Chunk = chunk | {"observations": observations}
    if group.is_episode and len(observations) > count:
        result["observations"], result["extra"] = observations[:count], observations[count:].copy()
        result["has_extra"] = np.arange(count) == count - 1
    elif next_arrays:
        counts |= {name: len(values) for name, values in next_arrays.items()}
        require_equal_rows(counts | {"observations": len(observations)})
        result |= _read_next_observations(next_arrays, observations, context)
    require_equal_rows(counts)
    return result, layout


def _require_rows(values: Any, name: str) -> None:
    if not get_shape(values):
        raise UserError(f"{name} is not an array with a row for each step.")


def _read_column(
    role: str, values: Any, name: str, count: int, ids: dict[str, int], is_episode: bool
) -> Chunk:
    """Returns what the array `name` gives: mostly one number for each of `count` rows."""
    shape = get_shape(values)
    if is_episode and role in (*FLAGS, "not_terminals"):  # which may be one value for the episode
        values = np.nan_to_num(as_column(values if shape else np.ravel(values), name)) != 0
        if len(values) != count:
            values = np.where(np.arange(count) == count - 1, values[-1], role == "not_terminals")
    elif is_episode and role != "rewards" and (shape[:1] != (count,) or len(shape) > 2):
        return {}
    _require_rows(values, name)
    if role == "episode":
        if isinstance(values, list) and len(set(map(get_shape, values))) > 1:
            raise UserError(f"{name} must hold one id for each step, not nested lists.")
        text = TextColumn.from_values(values)
        codes = [ids.setdefault(n, len(ids)) if n not in ("", "nan") else -1 for n in text.names]
        return {role: np.array([*codes, -1], np.int32)[text.codes]}
    if role == "time" and np.asarray(values[:1]).dtype.kind in "MOU":
        from dt_jax.tools.ingest.readers import dates  # Arrow is slow to import

        times = dates.parse_dates(values, name) - np.datetime64(0, "ns")
        return {"clock": times / np.timedelta64(1, "ns"), "has_dates": True}
    values = as_column(values, name)
    if role in ("episode_ends", "episode_starts") and (len(values) != count or values.max() > 1):
        values = to_row_mask(values, role, name, count)
    if role == "not_terminals":
        return {"terminals": 1 - values.astype(np.float32)}
    return {"clock" if role in ("step", "time") else role: values}


def to_row_mask(indices: np.ndarray, role: str, name: str, count: int) -> np.ndarray:
    """Returns a mask [N]. An end is either the last row of an episode, or the first after it."""
    rows, indices = np.arange(count), indices - (role == "episode_ends" and indices[-1] == count)
    has_edge = indices[-1] == count - 1 if role == "episode_ends" else indices[0] == 0
    if not (has_edge and (np.diff(indices) > 0).all() and np.isin(indices, rows).all()):
        raise UserError(f"{name} are neither flags nor increasing indices of its {count:,} rows.")
    return np.isin(rows, indices)


def _read_optional_column(role: str, values: Any, count: int, kind: GroupKind) -> Chunk:
    """As `_read_column`, but returns nothing if the values do not fit the role."""
    try:
        values = as_column(values if get_shape(values) else np.ravel(values), role)
    except UserError:
        return {}
    if role == "episode_lengths":
        if kind == "stacked" and len(values) == 1 and values[0] in range(1, count + 1):
            return {"is_padding": np.arange(count) >= values[0]}
        if kind != "episode" and len(values) < values.sum() == count:
            return {"episode_ends": np.isin(np.arange(1, count + 1), values.cumsum())}
    elif role == "time_limits":  # which may also be the limit itself
        is_flag = len(values) == count and set(np.unique(np.nan_to_num(values))) == {0, 1}
        return {"timeouts": values == 1} if is_flag else {}
    # A discount may be 0.99 where a mask is 1.
    elif len(values) == count and ((values == 0) | (values == np.clip(values.max(), 0.9, 1))).all():
        return {role: values != 0} if role == "masks" or kind != "log" else {}
    return {}


def _read_next_observations(
    arrays: dict[str, Any], observations: np.ndarray, context: ReadContext
) -> Chunk:
    """Reads in chunks, because only those that the following row does not repeat are kept."""
    extra, has_extra = [], np.ones(len(observations), bool)
    for rows in split_into_chunks(*observations.shape):
        blocks = {n: as_vectors(v[rows], n, context.vocabulary)[0] for n, v in arrays.items()}
        if (values := join_columns(blocks)).shape[1] != observations.shape[1]:
            raise UserError(
                f"next_observations have size {values.shape[1]}, and observations "
                f"{observations.shape[1]}. To leave them out, add "
                "--config.data.columns.next_observations=none."
            )
        successors = observations[rows.start + 1 : rows.stop + 1]
        has_extra[rows][: len(successors)] = (values[: len(successors)] != successors).any(axis=1)
        extra.append(values[has_extra[rows]])
    return {"extra": np.concatenate(extra), "has_extra": has_extra, "has_next": True}


def _join_chunks(
    chunks: list[Chunk],
    first: ArrayGroup,
    layout: VectorLayout,
    ids: list[str],
    locations: list[Location],
) -> StepTable:
    sizes = [len(chunk["actions"]) for chunk in chunks]
    by_name: dict[str, list[Any]] = defaultdict(list)
    masks = {name for chunk in chunks for name in chunk} & {*FLAGS, "is_padding", "has_extra"}
    has_successor = np.repeat(["extra" in chunk for chunk in chunks], sizes)
    for chunk, size in zip(chunks, sizes, strict=True):
        if "rewards" in first.roles:
            chunk.setdefault("rewards", np.full(size, np.nan, np.float32))
        for name, values in ({name: np.zeros(size, bool) for name in masks} | chunk).items():
            by_name[name].append(values)
        chunk.clear()
    extra = np.concatenate(by_name.pop("extra", [by_name["observations"][0][:0]]))
    complete = {name: arrays for name, arrays in by_name.items() if len(arrays) == len(sizes)}
    has_dates, has_next = (bool(complete.pop(name, False)) for name in ("has_dates", "has_next"))
    columns = {
        name: concatenate_and_clear(arrays) if arrays[1:] else arrays[0]
        for name, arrays in complete.items()
    }
    observations, rows = columns.pop("observations"), np.arange(sum(sizes), dtype=np.int32)
    next_indices = np.where(has_successor, rows + 1, -1)
    if (has_extra := columns.pop("has_extra", None)) is not None:
        next_indices[has_extra] = len(observations) + np.arange(has_extra.sum())
    columns |= {"input_row": rows, "observation_index": rows, "next_index": next_indices}
    columns["group"] = np.zeros_like(rows)
    if "episode" in columns:  # sorted, so that shuffled rows give the same episodes
        order = sorted(range(len(ids)), key=lambda code: get_natural_sort_key(ids[code]))
        columns["episode"] = np.append(np.argsort(order), -1).astype(np.int32)[columns["episode"]]
        ids = [ids[code] for code in order]
    table = StepTable(
        columns, observations, extra, layout, first, ids, locations, has_dates, has_next
    )
    if table.is_episode_list:
        _number_episodes(table, sizes)
    return table


def _number_episodes(table: StepTable, sizes: list[int]) -> None:
    """Each group is an episode, unless ids show one with several, or an episode in several."""
    owners = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    if "episode" in table:
        codes, starts = table["episode"], np.cumsum(sizes) - sizes
        beginnings = zip(codes[starts], table.columns.get("clock", codes)[starts], strict=True)
        if (codes != codes[starts][owners]).any() or len(set(beginnings)) > len(set(codes[starts])):
            table.first_group = table.first_group._replace(kind="file")
            return
    if not table.has_step_numbers:
        table.columns.pop("clock", None)
    table["episode"] = table["group"] = owners
    has_several = len(table.get_file_starts()) > 1
    table.ids = [f"{name} of {file}" if has_several else name for _, file, name in table.locations]
