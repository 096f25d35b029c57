"""Checks an environment against a dataset or a policy, and aligns their columns."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dt_jax.common import flatten
from dt_jax.common.errors import UserError
from dt_jax.common.formatting import format_number
from dt_jax.common.images import describe_image
from dt_jax.common.normalization import Normalizer
from dt_jax.common.schema import Schema
from dt_jax.common.spaces import ActionSpace
from dt_jax.data import discrete_actions
from dt_jax.data.episodes import Episodes, compute_min_max
from dt_jax.data.memmap import get_example_actions, transform_columns
from dt_jax.envs.env_spec import PYTHON_ENV_PREFIX, EnvSpec, inspect_env
from dt_jax.envs.mujoco.locomotion import LOCOMOTION_TASKS
from dt_jax.envs.mujoco.tasks import find_mujoco_task
from dt_jax.tools.ingest.alignment import is_matched_by_name, match_categories, match_columns
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext

_V5_CONTACT_COLUMNS = 78  # of Gymnasium's Ant-v5, which leaves out the world's six
_MAX_OUTSIDE_FRACTION = 0.15  # of a column's values that noise may take outside its bounds
_MIN_USED_FRACTION = 0.1  # of an action's range, below which the network's outputs are too coarse


def get_column_order(env_spec: EnvSpec, source: str, fields: flatten.Fields) -> list[int]:
    """Returns the index among the columns `fields` of each value of the environment's
    observation.
    """
    expected, size = env_spec.fields, env_spec.observation_space.size
    return match_columns(env_spec.env_id, expected, source, fields, "observations", size)


def get_action_order(env_spec: EnvSpec, source: str, schema: Schema) -> list[int]:
    expected, size = env_spec.schema.action_fields, env_spec.action_space.size
    return match_columns(env_spec.env_id, expected, source, schema.action_fields, "actions", size)


def with_categories(env_spec: EnvSpec, schema: Schema) -> EnvSpec:
    """Returns `env_spec`, with the categories of `schema` in its Text spaces."""
    if not (env_spec.schema.has_text or schema.has_text):
        return env_spec
    observed, chosen = match_categories(env_spec.env_id, env_spec.schema, "the data", schema)
    fields = tuple(
        f._replace(categories=chosen.get(f.name, ())) for f in env_spec.schema.action_parts
    )
    schema = replace(env_spec.schema, categories=tuple(observed.items()), action_parts=fields)
    actions, size = env_spec.action_space, env_spec.observation_space.size
    counts = np.array(list(map(len, schema.list_action_categories(actions.size))))
    size += sum(map(len, observed.values()))
    return replace(
        env_spec,
        schema=schema,
        fields=tuple((name, count or len(observed[name])) for name, count in env_spec.fields),
        observation_space=replace(env_spec.observation_space, size=size),
        action_space=replace(actions, high=np.where(counts, counts - 1, actions.high)),
    )


def align_to_env(
    env_spec: EnvSpec,
    source: str,
    episodes: Episodes,
    context: ReadContext,
    log_message: Callable[[str], None],
) -> Episodes:
    """Checks `episodes`, and returns them with their columns in the environment's order."""
    _require_same_images(env_spec, source, episodes)
    episodes = _with_zero_columns(env_spec, episodes, log_message)
    sizes = episodes.observations.shape[1], episodes.actions.shape[1]
    if sizes != env_spec.sizes:
        raise UserError(
            f"The data does not fit the environment. {source} has observations of size "
            f"{sizes[0]}{_format_fields(episodes.fields)} and actions of size {sizes[1]}; "
            f"{env_spec.env_id} has {env_spec.sizes[0]}{_format_fields(env_spec.fields)} and "
            f"{env_spec.sizes[1]}."
        )
    _require_same_robot(env_spec, source, episodes)
    if env_spec.schema.action_parts:
        order = get_action_order(env_spec, source, episodes.schema)
        episodes = replace(episodes, actions=episodes.actions[:, order])
    if env_spec.schema.action_parts or env_spec.schema.has_text or env_spec.schema.images:
        episodes = replace(episodes, schema=env_spec.schema)
    if env_spec.fields and env_spec.fields != episodes.fields:
        if is_matched_by_name(env_spec.fields, episodes.fields):
            order = get_column_order(env_spec, source, episodes.fields)
            episodes = episodes.map_observations(lambda rows: rows[:, order], env_spec.fields)
        else:
            names = flatten.describe_fields(env_spec.fields)
            log_message(f"Note: the data's columns are taken to be {names}.")
            episodes = replace(episodes, fields=env_spec.fields)
    _require_integer_actions(env_spec, source, episodes)
    actions = episodes.in_memory_sample.actions
    context.resolve_issues(check_action_bounds(actions, env_spec.action_space, env_spec.env_id))
    for describe in (
        _describe_origin,
        _describe_lengths,
        _describe_actions,
        _describe_observations,
    ):
        for message in describe(env_spec, episodes):
            log_message(message)
    return episodes


def _describe_origin(env_spec: EnvSpec, episodes: Episodes) -> Iterator[str]:
    env_id = env_spec.env_id.removeprefix(PYTHON_ENV_PREFIX).rpartition(":")[2]
    if episodes.env_id not in (None, env_id):
        yield f"Note: the data was recorded in {episodes.env_id}, not in {env_spec.env_id}."
    elif episodes.env_kwargs is not None and env_spec.kwargs is not None:
        recorded, current = json.loads(episodes.env_kwargs), json.loads(env_spec.kwargs)
        for key in sorted(recorded.keys() | current.keys()):
            if (values := (recorded.get(key), current.get(key)))[0] != values[1]:
                yield (
                    f"Warning: the data was recorded with {key}={values[0]!r}, and "
                    f"{env_spec.env_id} has {values[1]!r}. To match it, set env.kwargs."
                )


def _describe_lengths(env_spec: EnvSpec, episodes: Episodes) -> Iterator[str]:
    if not env_spec.has_time_limit:
        yield (
            f"Note: {env_spec.env_id} declares no time limit, so its episodes end after at most "
            f"{env_spec.horizon:,} steps. To change that, set env.max_steps."
        )
    elif (longest := episodes.lengths.max()) > env_spec.horizon:
        yield (
            f"Warning: the data has episodes of up to {longest:,} steps, and those of "
            f"{env_spec.env_id} end after {env_spec.horizon:,}. To match it, set env.max_steps."
        )


def _describe_actions(env_spec: EnvSpec, episodes: Episodes) -> Iterator[str]:
    space, (low, high) = env_spec.action_space, compute_min_max(episodes.actions)
    is_bounded = ~space.is_integer & (space.high - space.low < 1e30)
    is_narrow = (
        is_bounded & (low < high) & (high - low < _MIN_USED_FRACTION * (space.high - space.low))
    )
    is_unit_range = is_bounded & (np.abs([low + 1, high - 1]).max(axis=0) < 0.02)
    is_unit_range &= (space.low < -1.2) | (space.high > 1.2)
    for mask, advice in (
        ((low < space.low - 1e-4) | (high > space.high + 1e-4), "It is clipped to those."),
        (is_unit_range, "If it was stored rescaled, convert it to the environment's units."),
        (
            is_narrow & ~is_unit_range,
            "To learn it precisely, set limits.action_min and action_max.",
        ),
    ):
        for column in np.flatnonzero(mask)[:1]:
            yield (
                (
                    f"Warning: the data's action {column} is "
                    f"{_format_range((low, high), column)}, and its bounds in {env_spec.env_id} "
                    f"are {_format_range((space.low, space.high), column)}. "
                )
                + advice
            )


def _describe_observations(env_spec: EnvSpec, episodes: Episodes) -> Iterator[str]:
    if env_spec.observation_bounds is None or episodes.has_images or episodes.schema.categories:
        return
    observations, bounds = episodes.in_memory_sample.observations, env_spec.observation_bounds
    fractions = _compute_outside_fractions(
        observations[:: len(observations) // 10_000 + 1], *bounds
    )
    if fractions[column := int(fractions.argmax())] > _MAX_OUTSIDE_FRACTION:
        label = flatten.list_column_labels(episodes.fields, len(fractions))[column]
        yield (
            f"Warning: the data's observation {label} is "
            f"{_format_range(compute_min_max(observations), column)}, and its bounds in "
            f"{env_spec.env_id} are {_format_range(bounds, column)}. Check its units and order."
        )


def _format_range(bounds: Any, column: int) -> str:
    return f"from {format_number(bounds[0][column])} to {format_number(bounds[1][column])}"


def _compute_outside_fractions(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    margin = 0.05 * np.nan_to_num(high - low, posinf=0) + 1e-4
    return ((values < low - margin) | (values > high + margin)).mean(axis=0)


def check_action_bounds(actions: np.ndarray, space: ActionSpace, owner: str) -> Iterator[Issue]:
    """Noise takes a few logged `actions` [N, A] outside the bounds, and other units take many."""
    fractions = _compute_outside_fractions(actions, space.low, space.high)
    if fractions[column := int(fractions.argmax())] > _MAX_OUTSIDE_FRACTION:
        yield Issue(
            "action_bounds",
            f"The data's action {column} runs {_format_range(compute_min_max(actions), column)}, "
            f"and that of {owner} {_format_range((space.low, space.high), column)}, so "
            f"{fractions[column]:.0%} would be clipped. If they are in other units, convert them.",
        )


def _require_integer_actions(env_spec: EnvSpec, source: str, episodes: Episodes) -> None:
    space, (low, high) = env_spec.action_space, compute_min_max(episodes.actions)
    is_integer, is_outside = space.is_integer, (low < space.low - 1e-4) | (high > space.high + 1e-4)
    if (
        is_outside[is_integer].any()
        or (get_example_actions(episodes.actions)[:, is_integer] % 1).any()
    ):
        raise UserError(
            f"The data does not fit the environment. {source} has actions from "
            f"{format_number(low.min())} to {format_number(high.max())}; {env_spec.env_id} takes "
            f"integers from {space.low[is_integer].min():g} to "
            f"{space.high[is_integer].max():g}."
        )


def drop_zero_columns(env_id: str, episodes: Episodes) -> Episodes:
    """Returns `episodes` without the columns that a MuJoCo task always leaves at zero."""
    if not (task := find_mujoco_task(env_id)) or not task.zero_columns:
        return episodes
    return replace(episodes, observations=episodes.observations[:, : -task.zero_columns], fields=())


def _with_zero_columns(
    env_spec: EnvSpec, episodes: Episodes, log_message: Callable[[str], None]
) -> Episodes:
    """Returns Ant's data as D4RL has it, whether it came with contact forces, zeros or neither."""
    task, size = find_mujoco_task(env_spec.env_id), episodes.observations.shape[1]
    if task is None or not task.zero_columns:
        return episodes
    count = env_spec.observation_space.size - task.zero_columns
    if size - count not in (0, _V5_CONTACT_COLUMNS, task.zero_columns):
        return episodes
    if compute_min_max(episodes.observations)[:, count:].any():
        log_message(f"Note: the data's contact forces are set to zero, as in {env_spec.env_id}.")
    elif size == env_spec.observation_space.size:
        return episodes
    append_zeros = functools.partial(np.pad, pad_width=((0, 0), (0, task.zero_columns)))
    return episodes.map_observations(
        lambda rows: transform_columns(rows[:, :count], append_zeros), ()
    )


def _require_same_images(env_spec: EnvSpec, source: str, episodes: Episodes) -> None:
    shapes = episodes.image_shape, env_spec.observation_space.image_shape
    if _squeeze_shape(shapes[0]) != _squeeze_shape(shapes[1]):
        actual, expected = (describe_image(shape) if shape else "vectors" for shape in shapes)
        raise UserError(
            f"The data does not fit the environment. {source} has {actual}; {env_spec.env_id} has "
            f"{expected}."
        )
    logged, observed = (sorted(dict(item.schema.images).values()) for item in (episodes, env_spec))
    if logged and logged != observed:
        raise UserError(
            f"The data does not fit the environment. Among the fields of {source} are images of "
            f"shapes {logged}; those of {env_spec.env_id} have {observed}."
        )


def _format_fields(fields: flatten.Fields) -> str:
    return f" [{flatten.describe_fields(fields)}]" if fields else ""


def _require_same_robot(env_spec: EnvSpec, source: str, episodes: Episodes) -> None:
    """Walker2d and HalfCheetah have the same shapes, so only their heights tell them apart."""
    if not (task := find_mujoco_task(env_spec.env_id)) or task.name not in LOCOMOTION_TASKS:
        return
    low, high = np.quantile(episodes.in_memory_sample.observations[:, 0], [0.02, 0.98])
    names = [
        name
        for name, other in LOCOMOTION_TASKS.items()
        if other.typical_heights[0] < low < high < other.typical_heights[1]
    ]
    for name in reversed(names) if task.name not in names else ():
        if inspect_env(LOCOMOTION_TASKS[name].env_id).sizes[0] == env_spec.sizes[0]:
            raise UserError(
                f"The data does not fit the robot. In {source} the torso is at heights {low:.2f} "
                f"to {high:.2f}, like a {name}'s; a {task.name}'s is within "
                f"{task.typical_heights[0]} to {task.typical_heights[1]}."
            )


def _with_action_order(env_spec: EnvSpec, schema: Schema) -> EnvSpec:
    """Returns `env_spec` with its action's fields in the order in which a policy gives them."""
    fields, order = env_spec.schema.action_parts, get_action_order(env_spec, "The run", schema)
    starts = np.cumsum([0, *(field.size for field in fields[:-1])])
    fields = tuple(fields[index] for index in np.argsort(np.take(order, starts)))
    space, columns = env_spec.action_space, np.argsort(order)
    space = ActionSpace(
        space.low[columns], space.high[columns], integer_mask=space.is_integer[columns]
    )
    return replace(
        env_spec, action_space=space, schema=replace(env_spec.schema, action_parts=fields)
    )


def with_policy_order(env_spec: EnvSpec, fields: flatten.Fields, schema: Schema) -> EnvSpec:
    """Returns `env_spec` in a policy's column order, if they differ only in that order."""
    names = [[field.name for field in item.action_parts] for item in (env_spec.schema, schema)]
    if names[0] != names[1] and sorted(names[0]) == sorted(names[1]):
        env_spec = _with_action_order(env_spec, schema)
    if env_spec.fields == fields or sorted(env_spec.fields) != sorted(fields):
        return env_spec
    columns = np.argsort(get_column_order(env_spec, "The run", fields)).tolist()
    bounds = (
        None if env_spec.observation_bounds is None else env_spec.observation_bounds[:, columns]
    )
    return replace(env_spec, fields=fields, columns=tuple(columns), observation_bounds=bounds)


def align_to_policy(
    env_spec: EnvSpec, normalizer: Normalizer, fields: flatten.Fields, schema: Schema
) -> EnvSpec:
    """Checks a trained policy against `env_spec`, and returns that as the policy must see it."""
    observations, actions = normalizer.observation_space, normalizer.action_space
    env_spec = with_categories(env_spec, schema).with_frame_shape(observations.image_shape)
    if env_spec.schema.action_parts and len(actions.low) == env_spec.action_space.size:
        env_spec = _with_action_order(env_spec, schema)
    env_observations, env_actions = env_spec.observation_space, env_spec.action_space
    fits = (observations.size, len(actions.low)) == env_spec.sizes
    fits &= _squeeze_shape(observations.image_shape) == _squeeze_shape(env_observations.image_shape)
    for column in np.flatnonzero(env_actions.is_integer).tolist() if fits else ():
        levels = actions.column_levels[column]
        is_within = (levels >= env_actions.low[column]) & (levels <= env_actions.high[column])
        fits &= len(levels) > 0 and bool((is_within & (levels % 1 == 0)).all())
    if not fits:
        actual, expected = (
            describe_image(space.image_shape)
            if space.image_shape
            else f"size {space.size}{_format_fields(names)}"
            for space, names in ((observations, fields), (env_observations, env_spec.fields))
        )
        kind = "discrete" if env_actions.is_integer.all() else "continuous"
        raise UserError(
            f"The policy does not fit the environment. Its observations are {actual}, and its "
            f"actions {discrete_actions.describe_action_space(actions, schema)}. Those of "
            f"{env_spec.env_id} are {expected}, and "
            f"{discrete_actions.describe_action_space(env_actions).replace('continuous', kind, 1)}."
        )
    order = get_column_order(env_spec, "The run", fields)
    return (
        env_spec
        if order == sorted(order)
        else replace(env_spec, columns=tuple(np.argsort(order).tolist()))
    )


def _squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side > 1)
