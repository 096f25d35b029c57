"""Detects stacked arrays, whose first two axes are the episode and the step."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.array_conversion import as_vectors, get_shape
from dt_jax.tools.ingest.parsing.column_roles import Roles
from dt_jax.tools.ingest.parsing.read_context import ReadContext

PER_STEP = ("rewards", "terminals", "not_terminals", "timeouts", "dones", "episode_ends")


def is_stacked(arrays: Mapping[str, Any], roles: Roles, context: ReadContext) -> bool:
    shapes = {role: get_shape(arrays[names[0]]) for role, names in roles.items()}
    obs_shape, action_shape = shapes["observations"], shapes["actions"]
    if min(len(obs_shape), len(action_shape)) < 2 or action_shape[1] < 2:
        return False
    if (obs_shape[0] - action_shape[0], obs_shape[1] - action_shape[1]) not in (
        (0, 0),
        (0, 1),
        (1, 0),
    ):
        return False
    step_shapes = [
        shapes[role] for role in PER_STEP if shapes.get(role, ())[:2] == action_shape[:2]
    ]
    if "rewards" in roles:
        return shapes["rewards"] in step_shapes and (
            len(obs_shape) > 2 or action_shape[1] > 4 or len(step_shapes) > 1
        )
    has_rows = any(len(shapes.get(role, ())) == 1 for role in ("timeouts", "dones", "step", "time"))
    if "episode" in roles and len(shapes["episode"]) == 1:
        has_rows |= len(np.unique(arrays[roles["episode"][0]])) < action_shape[0]
    is_split = context.split_every or context.episode_length not in (None, action_shape[1])
    are_discrete = getattr(arrays[roles["actions"][0]], "dtype", np.dtype(float)).kind in "iu"
    are_discrete &= action_shape[1] > 3 and "terminals" not in roles and "episode" not in roles
    has_axes = len(obs_shape) > 2 and (
        len(action_shape) > 2 or shapes.get("masks") == action_shape or are_discrete
    )
    return bool(step_shapes) or (has_axes and not (has_rows or is_split or "episode_ends" in roles))


def _has_padding_mask(arrays: Mapping[str, Any], roles: Roles) -> bool:
    """Whether lengths, or a mask of a leading part of each row, show that rows are episodes."""
    if "masks" in roles and len(get_shape(masks := arrays[roles["masks"][0]])) == 2:
        return bool((changes := np.diff(np.asarray(masks, float))).any() and (changes <= 0).all())
    return "episode_lengths" in roles or "is_padding" in roles


def is_time_first(arrays: Mapping[str, Any], roles: Roles, context: ReadContext) -> bool:
    """Whether the axes are (step, environment), as in a vector buffer, not (episode, step)."""
    observations, actions = (arrays[roles[role][0]] for role in ("observations", "actions"))
    if getattr(observations, "dtype", np.dtype(object)).kind not in "fiub":  # lists are of episodes
        return False
    if observations.shape[:2] != get_shape(actions)[:2]:
        return bool(observations.shape[0] != len(actions))

    if _has_padding_mask(arrays, roles):
        return False

    def flatten_steps(values: Any) -> np.ndarray:
        side = max(min(64, math.isqrt((1 << 22) // math.prod(observations.shape[2:]))), 3)
        values = np.asarray(values[:side, :side], float)
        return values.reshape(*values.shape[:2], -1)

    current = following = flatten_steps(observations)
    if "next_observations" in roles:
        following = flatten_steps(arrays[roles["next_observations"][0]])
    if len(current) < 2 or following.shape != current.shape:
        return False

    def compute_distance(first: np.ndarray, second: np.ndarray) -> float:
        return float(np.nanmedian(np.abs(first - second).sum(axis=2)))

    first_axis_distance, second_axis_distance = (
        compute_distance(following[:-1], current[1:]),
        compute_distance(following[:, :-1], current[:, 1:]),
    )
    if "next_observations" in roles:
        return bool(first_axis_distance < second_axis_distance) and "masks" not in roles
    arrays_shape = f"Its arrays have {len(observations):,} rows of {observations.shape[1]:,}"
    if (
        current.size > 200
        and not 0.5 * second_axis_distance < first_axis_distance < 2 * second_axis_distance
    ):
        # Episodes may resemble each other too, but then distant ones do as much as neighbors.
        is_specific = first_axis_distance < 0.7 * compute_distance(
            current, np.roll(current, len(current) // 2, axis=0)
        )
        message = f"{arrays_shape}, and the observations change smoothly from row to row."
        if first_axis_distance >= second_axis_distance or "masks" in roles:
            return False
    else:
        flag_roles = (role for role in PER_STEP[1:] if role in roles and role != "not_terminals")
        flags = (arrays[roles[role][0]] for role in flag_roles)
        ends: Any = sum(as_vectors(flag, "flags")[0] for flag in flags if len(get_shape(flag)) > 1)
        if not np.ndim(ends) or np.all(ends[:, -1]) or not (ends[:, :-1] > ends[:, 1:]).any():
            return False
        is_specific = len(ends) > ends.shape[1]
        message = f"{arrays_shape}, within which episodes end."
    message += " Each row may be one step of several environments."
    return context.resolve_issue(Issue("time_first", message, is_specific=is_specific))
