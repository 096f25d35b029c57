"""The interfaces of host environments and pure JAX environments."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from dt_jax.common.types import ArrayLike


class StepResult(NamedTuple):
    """The result of one step in N environments, in the user's units."""

    observations: ArrayLike  # [N, O], not finite if the physics failed
    rewards: ArrayLike  # [N]
    terminated: ArrayLike  # [N] bool
    truncated: ArrayLike  # [N] bool
    successes: ArrayLike = None  # [N], the environment's success flag, or NaN if it reports none


class HostEnv(Protocol):
    """Indexed copies of one environment, stepped on the host.

    It may also have an attribute `allowed` [N, C], with the current action masks.
    """

    env_count: int

    def reset(self, env_index: int, seed: int) -> np.ndarray:
        """Starts an episode in one environment, and returns its observation [O]."""

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        """Applies `actions` [N, A] to the environments `env_indices` [N]."""

    def close(self) -> None:
        """Frees the environments."""


class PureEnv(Hashable, Protocol):
    """One environment as pure functions, to be vmapped inside a compiled rollout.

    It may also have `allowed(state)`, which returns the action mask [C].
    """

    def sample_start(self, seed: int) -> np.ndarray:
        """Samples an episode's initial conditions, on the host."""

    def reset(self, start: Array) -> tuple[Any, Array]:
        """Returns the state and the observation [O] for the initial conditions `start`."""

    def step(self, state: Any, action: Array) -> tuple[Any, StepResult]:
        """Returns the state and the result after `action` [A]."""
