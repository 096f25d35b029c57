"""Gymnasium's spaces as flat vectors with bounds and named fields."""

import json
from typing import Any

import numpy as np
from gymnasium import spaces

from dt_jax.common.errors import UserError
from dt_jax.common.flatten import iterate_leaves
from dt_jax.common.schema import TEXT, ActionField
from dt_jax.common.spaces import ActionSpace

_MAX_ONE_HOT_SIZE = 4096


def flatten_action_space(
    env_id: str, actions: spaces.Space
) -> tuple[ActionSpace, tuple[ActionField, ...]]:
    """Returns the flat space, and the fields of a Dict or Tuple. Discrete columns are integer.

    A Text field has the bounds 0 to 0 until a dataset provides its categories.
    """
    columns, fields = [], []
    for name, leaf in iterate_leaves(_as_tree(actions)):
        is_text = bool(name) and isinstance(leaf, spaces.Text)
        low, high = map(np.ravel, (0, 0) if is_text else _get_bounds(env_id, leaf))
        columns.append([low, high, np.full(len(low), not isinstance(leaf, spaces.Box))])
        if name:
            layout = ((), TEXT) if is_text else (leaf.shape, str(leaf.dtype))
            fields.append(ActionField(name, *layout))
    low, high, is_integer = np.concatenate(columns, axis=1, dtype=float)
    return ActionSpace(low, high, integer_mask=is_integer > 0), tuple(fields)


def serialize_kwargs(spec: Any) -> str | None:
    """Returns the plain arguments of a Gymnasium `spec` as JSON, without those for rendering."""
    if spec is None:
        return None
    plain = {k: v for k, v in spec.kwargs.items() if isinstance(v, int | float | str)}
    return json.dumps({k: v for k, v in plain.items() if not k.startswith("render")})


def get_observation_bounds(space: spaces.Space) -> np.ndarray | None:
    """Returns the bounds [2, O] of a flat observation, or None unless all its fields have some."""
    try:
        bounds = [_get_bounds("", leaf) for _, leaf in iterate_leaves(_as_tree(space))]
    except UserError:
        return None
    return np.concatenate([[np.ravel(low), np.ravel(high)] for low, high in bounds], 1, dtype=float)


def list_discrete_fields(space: spaces.Space) -> tuple[tuple[str, int, int], ...]:
    """Returns the name, first value and value count of each field that needs a one-hot encoding.

    A field of two values needs none. One of more than 4,096 holds a number, not a category.
    """
    return tuple(
        (name, int(leaf.start), int(leaf.n))
        for name, leaf in iterate_leaves(_as_tree(space))
        if isinstance(leaf, spaces.Discrete) and 2 < leaf.n <= _MAX_ONE_HOT_SIZE
    )


def has_fixed_size(space: spaces.Space) -> bool:
    leaves = (leaf for _, leaf in iterate_leaves(_as_tree(space)))
    return not any(
        isinstance(leaf, spaces.Sequence | spaces.Graph | spaces.OneOf) for leaf in leaves
    )


def _as_tree(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _as_tree(subspace) for key, subspace in space.spaces.items()}
    return tuple(map(_as_tree, space.spaces)) if isinstance(space, spaces.Tuple) else space


def _get_bounds(env_id: str, actions: spaces.Space) -> tuple[Any, Any]:
    if isinstance(actions, spaces.Box):
        return actions.low, actions.high
    if isinstance(actions, spaces.Discrete):
        return actions.start, actions.start + actions.n - 1
    if isinstance(actions, spaces.MultiDiscrete):
        return actions.start, actions.start + actions.nvec - 1
    if isinstance(actions, spaces.MultiBinary):
        return np.zeros(actions.shape, int), np.ones(actions.shape, int)
    raise UserError(
        f"{env_id} has the unsupported action space {actions}. Box, Discrete, MultiDiscrete and "
        "MultiBinary are supported, as is a Dict or a Tuple of those and of Text."
    )
