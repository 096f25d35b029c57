"""Image observations, which are stored flat beside their shape."""

import math
from typing import Any

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.common.flatten import Fields

ATARI_SHAPE, SCREEN_SHAPE = (84, 84), (210, 160)
_MAX_GRID_SIZE = 4096
_LUMA = np.array([0.2989, 0.5870, 0.1140])  # the emulator's grayscale conversion

ImageFields = tuple[
    tuple[str, tuple[int, ...]], ...
]  # the fields that are images, and their shapes


def get_image_shape(observation: Any) -> tuple[int, ...]:
    """Returns the shape of a uint8 image [H, W], [H, W, C] or [C, H, W], or () for anything else.

    A leading frame axis is merged into the height, or into the channels.
    """
    if getattr(observation, "dtype", None) != np.uint8 or observation.ndim not in (2, 3, 4):
        return ()
    shape = tuple(observation.shape)
    return (shape[0] * shape[1], *shape[2:]) if len(shape) == 4 else shape


def is_large_grid(shape: tuple[int, ...]) -> bool:
    """Whether an array is likely an image that should be uint8, and too large to be a vector."""
    return sum(side > 1 for side in shape) > 2 and math.prod(shape) > _MAX_GRID_SIZE


def describe_image(shape: tuple[int, ...]) -> str:
    return f"images of {' x '.join(map(str, shape))}"


def get_pixel_mask(fields: Fields, images: ImageFields, size: int) -> np.ndarray:
    """Returns a mask [O] of the columns that belong to `images`."""
    if not images:
        return np.zeros(size, bool)
    return np.repeat([name in dict(images) for name, _ in fields], [count for _, count in fields])


def resize_screen(screen: np.ndarray) -> np.ndarray:
    """Converts a grayscale or RGB Atari screen to 84 by 84 grayscale, as DQN Replay did."""
    try:
        import cv2
    except ImportError as error:
        raise UserError(
            "Resizing Atari screens requires the extra: pip install 'dt-jax[atari]'."
        ) from error
    grey = np.floor(screen @ _LUMA + 0.5).astype(np.uint8) if screen.ndim == 3 else screen
    return cv2.resize(grey, ATARI_SHAPE, interpolation=cv2.INTER_AREA)
