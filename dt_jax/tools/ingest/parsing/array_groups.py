"""Splits a file's contents into groups: named arrays that have one row for each step."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dt_jax.common.errors import UserError, prefix_errors
from dt_jax.common.flatten import iterate_leaves
from dt_jax.config.columns import ColumnsConfig
from dt_jax.data.column_names import get_natural_sort_key
from dt_jax.tools.ingest.parsing import padded_arrays
from dt_jax.tools.ingest.parsing.array_conversion import get_shape
from dt_jax.tools.ingest.parsing.column_roles import (
    Roles,
    describe_roles,
    get_reward_weights,
    list_used_names,
)
from dt_jax.tools.ingest.parsing.layouts import DEFAULT_LAYOUT, Layout, detect_layout
from dt_jax.tools.ingest.parsing.read_context import ReadContext

# A log may continue in the next group, and a file may not. "stacked" is one row of stacked arrays.
GroupKind = Literal["log", "file", "episode", "stacked"]


class ArrayGroup(NamedTuple):
    arrays: dict[str, Any]  # only those that have a role
    roles: Roles
    layout: Layout
    kind: GroupKind
    episode: str = ""  # its number or key, if it is one of a list
    files: Sequence[tuple[str, int]] = (("", 0),)  # each one's name and first row
    weights: Mapping[str, float] = {}  # of each column, if the rewards are a sum

    @property
    def is_episode(self) -> bool:
        return self.kind in ("episode", "stacked")


def flatten_arrays(tree: Any) -> dict[str, Any]:
    """Returns a nested mapping's arrays by path. A list of records becomes one list per field."""
    arrays: dict[str, Any] = {}
    for name, values in iterate_leaves(tree):
        if isinstance(values, list) and values and _is_record(values[0]):
            steps = [dict(iterate_leaves(step, name)) for step in values]
            keys = dict.fromkeys(key for step in steps for key in step if key != name)
            columns = {key: [step.get(key) for step in steps] for key in keys}
            arrays |= {k: cells for k, cells in columns.items() if not all(map(_is_empty, cells))}
        elif values is not None:
            arrays[name] = values
    return arrays


def _is_empty(value: Any) -> bool:
    return isinstance(value, list) and not value


def _has_no_steps(episode: Any, context: ReadContext) -> bool:
    """Whether `episode` is empty, as a recorder leaves it when it stops after a reset."""
    if not isinstance(episode, Mapping):
        return _is_empty(episode)
    arrays = dict(iterate_leaves(episode))
    if not any(
        isinstance(v, list | np.ndarray) and getattr(v, "ndim", 1) and not len(v)
        for v in arrays.values()
    ):
        return False
    if _has_roles(arrays, context):
        return get_shape(arrays[context.get_roles(list(arrays))["actions"][0]])[:1] == (0,)
    return not _contains_steps(episode, context)


def _is_record(step: Any) -> bool:
    """Whether `step` has fields. A tuple of numbers is a vector, not a record."""
    is_tuple = isinstance(step, tuple) and not all(map(np.isscalar, step))
    has_text = isinstance(step, tuple) and any(isinstance(value, str) for value in step)
    return is_tuple or has_text or isinstance(step, Mapping)


def split_into_groups(
    tree: Any, context: ReadContext, kind: GroupKind = "file", episode: str = ""
) -> list[ArrayGroup]:
    """Splits a mapping of arrays, or nested lists and mappings of those, without reading them."""
    if isinstance(tree, list | tuple | Iterator):
        return _split_list(list(tree), context)
    if not hasattr(tree, "items"):  # a data frame has them too
        raise UserError(f"It is a {type(tree).__name__}, not a dict of arrays or a list of those.")
    tree = {str(key): _as_column(value) for key, value in tree.items()}
    groups = {
        key: tree[key] for key in sorted(tree, key=get_natural_sort_key) if _is_group(tree[key])
    }
    numbered = {key: group for key, group in groups.items() if re.fullmatch(r"\D*\d+", key)}
    if numbered and not episode and _has_roles(next(iter(numbered.values())), context):
        return from_episodes(numbered.items(), context)
    arrays = flatten_arrays(tree)
    if not detect_layout(arrays).adapter and not _has_roles(arrays, context):
        # As in robomimic, whose episodes are under `data`, or in a dict from names to episodes.
        inner = {key: group for key, group in groups.items() if _contains_steps(group, context)}
        if len(inner) == 1:
            (only_group,) = inner.values()
            return split_into_groups(
                flatten_arrays({"": only_group}) if episode else only_group, context, kind, episode
            )
        if inner and not episode:
            return from_episodes(inner.items(), context)
    return from_arrays(arrays, context, kind, episode)


def _as_column(value: Any) -> Any:
    """Converts a dict from row numbers to cells, as pandas writes to JSON, to a list."""
    is_column = isinstance(value, dict) and all(
        str(key).isdecimal() and (cell is None or np.isscalar(cell)) for key, cell in value.items()
    )
    return [value[key] for key in sorted(value, key=int)] if is_column and value else value


def _is_group(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping)


def _has_roles(tree: Any, context: ReadContext) -> bool:
    try:
        return bool(
            context.get_roles(
                list(flatten_arrays({"": tree[:1]} if isinstance(tree, list) else tree))
            )
        )
    except UserError:
        return False


def _contains_steps(group: Any, context: ReadContext) -> bool:
    children = (
        filter(_is_group, group[:2])
        if isinstance(group, list)
        else filter(_is_group, group.values())
    )
    return any(_contains_steps(child, context) for child in children) or _has_roles(group, context)


def _split_list(items: Sequence[Any], context: ReadContext) -> list[ArrayGroup]:
    items = [item._asdict() if hasattr(item, "_asdict") else item for item in items]
    items = [vars(item) if dataclasses.is_dataclass(item) else item for item in items]
    if items and isinstance(items[0], tuple | list) and items[0] and not _is_group(items[0]):
        raise UserError(
            "It is a list of tuples, whose items have no names. Name them, as in "
            "[dict(zip(['obs', 'action', 'reward', 'next_obs', 'done'], step)) for step in steps]."
        )
    if items and all(isinstance(item, Mapping) for item in items) and _are_steps(items, context):
        return from_arrays(flatten_arrays({"": items}), context, "file")
    return from_episodes(enumerate(items), context)


def _are_steps(items: Sequence[Mapping[str, Any]], context: ReadContext) -> bool:
    """Whether `items` are steps rather than episodes.

    Vectors of sizes 3 and 2 may be one step, or an episode of two steps with scalar values.
    """
    second = flatten_arrays(items[min(1, len(items) - 1)])
    # A step may leave a cell empty.
    first = flatten_arrays(items[-1]) | second | flatten_arrays(items[0])
    if not _has_roles(first, context) or detect_layout(first).is_stream:
        return False
    roles = context.get_roles(list(first))
    shapes = {role: get_shape(first[names[0]]) for role, names in roles.items()}
    observation_shape, action_shape = shapes["observations"], shapes["actions"]
    if () in (action_shape, observation_shape, shapes.get("rewards")):
        return True
    if len(items) < 2 or len(action_shape) > 1 or shapes.get("rewards", (1,)) != (1,):
        return False
    if any(
        get_shape(second.get(name)) != get_shape(first[name]) for name in list_used_names(roles)
    ):
        return False
    scalar_roles = {role for role, shape in shapes.items() if not shape}
    if "episode" in scalar_roles and first[roles["episode"][0]] == second[roles["episode"][0]]:
        return True
    # An episode may say once whether it terminated, or when it was recorded.
    step_roles = {"step", "dones"} | (
        {"time", *padded_arrays.PER_STEP} if observation_shape != action_shape else set()
    )
    return observation_shape[0] - action_shape[0] not in (0, 1) or bool(scalar_roles & step_roles)


def from_episodes(episodes: Iterable[tuple[Any, Any]], context: ReadContext) -> list[ArrayGroup]:
    """Converts pairs of a key and an episode, which is a mapping of arrays or a list of steps."""
    groups = []
    for key, episode in episodes:
        if _has_no_steps(episode, context):
            context.notes.append(f"Skipped episode {key}, which has no steps.")
            continue
        with prefix_errors(f"Episode {key}"):
            tree = flatten_arrays({"": episode}) if isinstance(episode, list) else episode
            groups += split_into_groups(tree, context, "episode", str(key))
    if not groups:
        raise UserError("It holds no episodes.")
    return groups


def from_arrays(
    arrays: dict[str, Any], context: ReadContext, kind: GroupKind, episode: str = ""
) -> list[ArrayGroup]:
    layout = detect_layout(arrays)
    if layout.tool == "D4RL's AntMaze" and context.columns != ColumnsConfig():
        layout = DEFAULT_LAYOUT
    if layout.adapter and isinstance(unpacked := layout.adapter(arrays), list):
        context.notes.append(f"It is laid out as by {layout.tool}.")
        return from_episodes(enumerate(unpacked), context)
    if layout.adapter and unpacked is not arrays:
        arrays = flatten_arrays(unpacked)
    elif layout.adapter:
        layout = DEFAULT_LAYOUT
    roles = context.get_roles(list(arrays), layout)
    used_arrays = {name: arrays[name] for name in list_used_names(roles)}
    _report_omitted_chunks(used_arrays, roles, context)
    if (is_stacked := padded_arrays.is_stacked(used_arrays, roles, context)) and layout.names.get(
        "episode_ends"
    ):
        layout = layout if layout.extra_row else DEFAULT_LAYOUT  # there a mask marks padding
        roles = context.get_roles(list(arrays), layout)
    if episode in ("", "0") or not context.notes:
        context.notes += [f"It is laid out as by {layout.tool}."] * bool(layout.tool)
        described = {
            r: n for r, n in roles.items() if r != "rewards" or not context.ignores_rewards
        }
        context.notes.append(describe_roles(described, list(arrays)))
    if is_stacked:
        used_arrays = {name: arrays[name] for name in list_used_names(roles)}
        groups = _split_stacked(used_arrays, roles, layout, episode, context)
    else:
        groups = [
            ArrayGroup(
                used_arrays, roles, layout, *(("log", "") if layout.is_stream else (kind, episode))
            )
        ]
    weights = get_reward_weights(context.columns, list(arrays))
    return [group._replace(weights=weights) for group in groups] if weights else groups


def _report_omitted_chunks(arrays: dict[str, Any], roles: Roles, context: ReadContext) -> None:
    """Warns of missing zarr chunks. A lost chunk looks like one that equals the fill value."""
    for role in ("observations", "actions", "rewards"):
        for name in (n for n in roles.get(role, ()) if hasattr(arrays[n], "find_omitted_rows")):
            # Some observation columns are always 0, such as Ant's contact forces.
            if chunks := arrays[name].find_omitted_rows(in_all_columns=role == "observations"):
                context.warnings.append(
                    f"{name} has no stored chunk for {sum(map(len, chunks)):,} rows, first at rows "
                    f"{chunks[0][0]} to {chunks[0][-1]}, which read as its fill value "
                    f"{arrays[name].fill_value}. If they held other values, copy the dataset again."
                )


def _split_stacked(
    arrays: dict[str, Any], roles: Roles, layout: Layout, episode: str, context: ReadContext
) -> list[ArrayGroup]:
    if padded_arrays.is_time_first(arrays, roles, context):
        arrays = {
            name: np.swapaxes(values, 0, 1) if len(get_shape(values)) > 1 else values
            for name, values in arrays.items()
        }
    count = len(arrays[roles["actions"][0]])
    arrays = {name: values for name, values in arrays.items() if get_shape(values)[:1] == (count,)}
    roles = {role: names for role, names in roles.items() if all(n in arrays for n in names)}
    arrays = {
        name: list(values) if hasattr(values, "iloc") else values for name, values in arrays.items()
    }
    return [
        ArrayGroup(
            {name: values[index] for name, values in arrays.items()},
            roles,
            layout,
            "stacked",
            label,
        )
        for index in range(count)
        for label in [f"{episode}/{index}" if episode else str(index)]
    ]
