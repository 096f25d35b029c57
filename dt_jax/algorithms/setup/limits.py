"""Resolves the `limits` config keys against a run's action space."""

from dataclasses import replace

import numpy as np

from dt_jax.algorithms.setup.action_space import derive_schema
from dt_jax.algorithms.setup.task_spec import Task
from dt_jax.common.action_limits import UNLIMITED, ActionLimits
from dt_jax.common.errors import UserError
from dt_jax.common.flatten import list_column_labels
from dt_jax.common.formatting import escape_as_line
from dt_jax.common.spaces import ActionSpace
from dt_jax.config.settings import LimitsConfig
from dt_jax.data.discrete_actions import infer_continuous_space

_DEFAULTS = {"action_min": -np.inf, "action_max": np.inf, "max_action_change": np.inf}
_ROUNDING_ERROR = 5e-7  # of a normalized action in float32, with a margin


def parse_limits(config: LimitsConfig, space: ActionSpace) -> np.ndarray:
    """Returns each column's minimum, maximum and maximum change [3, A], in the user's units."""
    is_continuous = np.array([not len(levels) for levels in space.column_levels])
    limits = np.repeat([[default] for default in _DEFAULTS.values()], len(is_continuous), axis=1)
    for row, key in zip(limits, _DEFAULTS, strict=True):
        if (text := getattr(config, key)) is None:
            continue
        values = np.array(text.split(","), float)
        if len(values) == len(row):
            row[:] = values
        elif is_continuous.any() and len(values) in (1, is_continuous.sum()):
            row[is_continuous] = values
        else:
            raise UserError(
                f"limits.{key}={text} must have one number for all continuous columns, or one for "
                f"each of the action's {len(row)} columns, of which {is_continuous.sum()} are "
                "continuous."
            )
    low, high, max_change = limits
    for column, levels in enumerate(space.column_levels):
        if len(levels) and (
            low[column] > levels[0]
            or high[column] < levels[-1]
            or max_change[column] < np.ptp(levels)
        ):
            raise UserError(
                f"Action column {column} is discrete, and limits apply only to continuous ones. "
                "Give it the limit inf or -inf, or set data.actions=continuous."
            )
    limits[:, ~is_continuous] = [[default] for default in _DEFAULTS.values()]
    is_integer = space.is_integer
    low[is_integer], limits[1:, is_integer] = (
        np.ceil(low[is_integer]),
        np.floor(limits[1:, is_integer]),
    )
    is_invalid = (np.maximum(low, space.low) > np.minimum(high, space.high)) | (max_change <= 0)
    for column in np.flatnonzero(is_invalid & is_continuous).tolist():
        raise UserError(
            f"Action column {column} runs from {space.low[column]:g} to {space.high[column]:g}, so "
            f"it cannot move under limits.action_min={low[column]:g}, action_max={high[column]:g} "
            f"and max_action_change={max_change[column]:g}."
        )
    return limits


def create_action_limits(config: LimitsConfig, space: ActionSpace) -> ActionLimits | None:
    """Returns the limits in normalized units, tightened so that rounding cannot exceed them."""
    if config == LimitsConfig():
        return None
    low, high, max_change = parse_limits(config, space)
    half_range = np.where(space.high > space.low, (space.high - space.low) / 2, 1)
    magnitude = np.maximum(abs(space.low), abs(space.high))
    resolution = np.finfo(np.result_type(space.dtype, np.float32)).eps * magnitude
    margin = np.minimum(
        _ROUNDING_ERROR * half_range + resolution, np.minimum(high - low, max_change) / 2
    )
    rows = (
        space.normalize(low + margin),
        space.normalize(high - margin),
        (max_change - margin) / half_range,
    )
    return ActionLimits(*map(tuple, np.clip(rows, -UNLIMITED, UNLIMITED).tolist()))


def narrow_action_space(config: LimitsConfig, space: ActionSpace, task: Task) -> ActionSpace:
    """Returns `space` without the part that neither the limits nor the logged actions reach."""
    if task.env_spec is None or (config.action_min, config.action_max) == (None, None):
        return space
    low, high, _ = parse_limits(config, space)
    if task.episodes is not None:
        logged = infer_continuous_space(task.datasets)
        low, high = np.minimum(low, logged.low), np.maximum(high, logged.high)
    return replace(space, low=np.maximum(space.low, low), high=np.minimum(space.high, high))


def describe_limits(config: LimitsConfig, space: ActionSpace, task: Task) -> str:
    """Names each limited column, since the keys list them by position."""
    size = len(space.low)
    labels = list_column_labels(
        derive_schema(task, space).action_fields or (("action", size),), size
    )
    descriptions = (
        f"{escape_as_line(label)} from {low:g} to {high:g}, by at most {change:g} a step"
        for label, (low, high, change) in zip(labels, parse_limits(config, space).T, strict=True)
        if np.isfinite([low, high, change]).any()
    )
    return f"Limits: {'; '.join(descriptions) or 'none'}."
