"""Validates a policy's inputs against the structure of its training data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dt_jax.algorithms.setup.fit_normalizer import check_supports_masks
from dt_jax.common.errors import UserError
from dt_jax.common.flatten import iterate_leaves
from dt_jax.common.formatting import format_names
from dt_jax.common.images import describe_image, get_image_shape
from dt_jax.common.normalization import Normalizer
from dt_jax.common.types import ArrayLike
from dt_jax.data.column_names import find_observation_columns
from dt_jax.inference.saved_run import SavedRun


def normalize_structure(observation: Any, run: SavedRun) -> Any:
    """Validates `observation`, and orders a table row as the run's columns were."""
    fields, shape = run.fields, run.normalizer.observation_space.image_shape
    if (
        hasattr(observation, "_asdict")
        and fields
        and set(observation._fields) >= dict(fields).keys()
    ):
        observation = observation._asdict()
    if not isinstance(observation, Mapping) and hasattr(observation, "items"):  # a frame's row
        by_name = dict(observation.items())
        observation = by_name if all(isinstance(key, str) for key in by_name) else observation
    if isinstance(observation, Mapping) and not fields:
        observation = _order_columns(dict(iterate_leaves(observation)), run)
    if shape:
        _check_image(observation, shape, "The observation")
    elif run.schema.images and isinstance(observation, Mapping | tuple):
        by_name_leaves = dict(iterate_leaves(observation))
        for name, image_shape in run.schema.images:
            if name in by_name_leaves:
                _check_image(by_name_leaves[name], image_shape, name)
    return observation


def _order_columns(row: dict[str, Any], run: SavedRun) -> Any:
    if len(row) == 1:
        return next(iter(row.values()))
    patterns = run.settings.data.columns.observations
    # A pattern kept the order of the file, which the run does not know.
    if (
        "*" in patterns
        or "?" in patterns
        or not (names := find_observation_columns(list(row), patterns))
    ):
        raise UserError(
            "The policy was trained on a plain vector, so it cannot order the columns "
            f"{format_names(list(row))}. Pass the values as a list, in the order of the data's "
            "columns."
        )
    return np.concatenate([np.ravel(row[name]) for name in names])


def _check_image(image: Any, shape: tuple[int, ...], name: str) -> None:
    """A flat image has no axis order to validate."""
    image = np.asarray(image)
    if image.dtype.kind == "f":
        raise UserError(
            f"{name} must be integers from 0 to 255, as in the data, not {image.dtype}."
        )
    actual_shape = get_image_shape(np.broadcast_to(np.uint8(0), image.shape)) or image.shape
    if image.ndim > 1 and [side for side in actual_shape if side > 1] != [
        s for s in shape if s > 1
    ]:
        raise UserError(
            f"{name} has the shape {image.shape}, and the policy was trained on "
            f"{describe_image(shape)}. Put its axes in that order."
        )


def check_has_mask(allowed: Any, normalizer: Normalizer) -> None:
    if allowed is None and normalizer.masked is not None:
        raise UserError(
            "This policy was trained with data.columns.allowed, and has not learned which actions "
            "are excluded. Pass allowed= at each step."
        )


def parse_action_masks(allowed: Any, run: SavedRun, count: int) -> np.ndarray:
    """Returns masks [count, C], from that many masks or from one."""
    check_supports_masks(run.method)
    normalizer, masks = run.normalizer, np.asarray(allowed)
    if not (size := normalizer.action_space.mask_size):
        raise UserError("allowed masks discrete actions, and this policy's actions are continuous.")
    if masks.shape not in ((size,), (count, size)) or not np.isin(masks, (0, 1)).all():
        raise UserError(
            f"allowed must have a 0 or a 1 for each of {size} discrete actions, not {allowed!r}."
        )
    masks = np.broadcast_to(masks == 1, (count, size))
    if not has_allowed_action(masks, normalizer).all():
        raise UserError("allowed excludes every action.")
    return masks


def has_allowed_action(masks: ArrayLike, normalizer: Normalizer) -> ArrayLike:
    """Returns, for each discrete column, whether `masks` [..., C] allow any of its values."""
    counts = list(filter(None, normalizer.action_space.counts))
    column_indicator = np.repeat(np.eye(len(counts), dtype=np.float32), counts, axis=0)
    return masks.astype(np.float32) @ column_indicator > 0
