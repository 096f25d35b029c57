"""Random number generation with one key per batch row.

A row's samples do not depend on its device, micro-batch or environment index. Values come from a
two-round integer hash of (key, position), which XLA fuses into its consumer. With Threefry, dropout
alone would take a third of a CPU update.
"""

import math
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_STRIDES = np.array([0x85EBCA77, 0xC2B2AE3D], np.uint32)
_EPISODE_STRIDES = np.array([0x27D4EB2F, 0x165667B1], np.uint32)


def hash_name(name: str) -> np.uint32:
    """Returns a hash of `name` that is the same in every process."""
    return np.uint32(zlib.crc32(name.encode()))


class Noise(NamedTuple):
    """A batch of PRNG keys, one per row."""

    keys: Array  # [B, 2] uint32

    @classmethod
    def from_key(cls, key: Array, rows: Array) -> "Noise":
        """Derives the keys of `rows` [B], which are indices in the global batch."""
        return cls(jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, rows)))

    def fold(self, label: str | Array) -> "Noise":
        """Returns independent keys, as `jax.random.fold_in` does.

        Args:
            label: A name, or an integer for each row [B].
        """
        number = hash_name(label) if isinstance(label, str) else label.astype(np.uint32)[:, None]
        return Noise(self.keys + number * _STRIDES)

    def advance_episodes(self, count: Any) -> "Noise":
        """Returns the keys of the episode after `count` automatic resets."""
        return Noise(self.keys + count.astype(np.uint32) * _EPISODE_STRIDES)

    def bits(self, *shape: int) -> Array:
        """Uniform uint32 `[B, *shape]`."""
        first, second = (self.keys[:, word].reshape(-1, *[1] * len(shape)) for word in (0, 1))
        position = jnp.arange(math.prod(shape), dtype=np.uint32).reshape(1, *shape)
        return hash_bits(first, second, position)

    def sample_keep_mask(self, drop_rate: float, *shape: int) -> Array:
        """Returns a dropout mask `[B, *shape]`, each entry false with probability `drop_rate`."""
        return self.bits(*shape) >= np.uint32(drop_rate * 2**32)

    def uniform(self, *shape: int) -> Array:
        """Floats `[B, *shape]` strictly between 0 and 1."""
        return (self.symmetric_uniform(*shape) + 1) / 2

    def symmetric_uniform(self, *shape: int) -> Array:
        """Floats `[B, *shape]` strictly between -1 and 1."""
        return ((self.bits(*shape) >> 9).astype(np.float32) + 0.5) * 2.0**-22 - 1.0

    def normal(self, *shape: int) -> Array:
        """Standard normal floats `[B, *shape]`."""
        return math.sqrt(2) * jax.lax.erf_inv(self.symmetric_uniform(*shape))

    def choice(self, logits: Array) -> Array:
        """Samples indices [B, ...] from the categorical distribution of `logits` [B, ..., N]."""
        return (logits - jnp.log(-jnp.log(self.uniform(*logits.shape[1:])))).argmax(axis=-1)


def hash_bits(first: Array, second: Array, position: Array) -> Array:
    """Mixes a key's two words with a position. The multipliers are Wellons' `lowbias32`."""
    x = position * np.uint32(0x9E3779B1) + first
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D) + second
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)
