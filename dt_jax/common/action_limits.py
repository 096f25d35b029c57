"""Bounds and rate limits on continuous actions, in normalized units."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

UNLIMITED = 1e30  # finite, so that sums with it are too


@dataclass(frozen=True)
class ActionLimits:
    """Each field has one value per action column. A discrete column is unlimited."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    max_change: tuple[float, ...]

    @property
    def has_rate_limit(self) -> bool:
        return min(self.max_change) < UNLIMITED

    def clip(self, actions: Array, previous: Array | None) -> Array:
        """Returns the nearest permitted `actions` [..., A] after the `previous` ones.

        A `previous` action that is None or NaN imposes no rate limit. If it lies so far outside the
        bounds that both limits cannot hold, the bounds do.
        """
        low, high, max_change = np.array([self.low, self.high, self.max_change], np.float32)
        if previous is not None and self.has_rate_limit:
            center = jnp.where(previous == previous, previous, actions)
            actions = jnp.clip(actions, center - max_change, center + max_change)
        return jnp.clip(actions, low, high)

    def clip_sequence(self, actions: Array, previous: Array | None) -> Array:
        """Clips `actions` [..., H, A] step by step, the first after `previous` [..., A]."""
        steps = []
        for index in range(actions.shape[-2]):
            steps.append(previous := self.clip(actions[..., index, :], previous))
        return jnp.stack(steps, axis=-2)
