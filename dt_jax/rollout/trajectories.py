"""Padded trajectories, as a rollout records them."""

from typing import NamedTuple

import numpy as np

from dt_jax.common.errors import RunError
from dt_jax.common.types import ArrayLike
from dt_jax.data.episodes import MAX_MAGNITUDE, Episodes


class Trajectories(NamedTuple):
    """N episodes, each padded to the horizon T, in the user's units."""

    observations: ArrayLike  # [N, T + 1, O]
    actions: ArrayLike  # [N, T, A]
    rewards: ArrayLike  # [N, T]
    lengths: ArrayLike  # [N]
    terminated: ArrayLike  # [N] bool
    failed: ArrayLike  # [N] bool, true if anything in the episode was NaN or huge
    successes: ArrayLike  # [N], the last reported success flag, or NaN
    allowed: ArrayLike = None  # [N, T, C] bool, the environment's action masks

    @classmethod
    def allocate(
        cls,
        count: int,
        horizon: int,
        observation_size: int,
        action_size: int,
        dtype: type = np.float32,
        mask_size: int = 0,
        float_dtype: type = np.float32,
    ) -> "Trajectories":
        return cls(
            np.zeros((count, horizon + 1, observation_size), dtype),
            np.zeros((count, horizon, action_size), float_dtype),
            np.zeros((count, horizon), float_dtype),
            np.zeros(count, np.int32),
            np.zeros(count, bool),
            np.zeros(count, bool),
            np.full(count, np.nan, np.float32),
            np.ones((count, horizon, mask_size), bool) if mask_size else None,
        )

    def compute_returns(self) -> np.ndarray:
        """Returns [N]. A failed episode counts its rewards before the failure."""
        is_valid = np.arange(self.rewards.shape[1]) < (self.lengths - self.failed)[:, None]
        return np.where(is_valid, self.rewards, 0).sum(axis=1, dtype=np.float64)

    def compute_penalized_returns(self) -> np.ndarray:
        """Returns [N], in which a failure is never an advantage.

        A failed episode scores at most the worst valid one. A negative return is extrapolated to
        the horizon.
        """
        returns, horizon = self.compute_returns(), self.rewards.shape[1]
        worst = np.minimum(returns, returns * horizon / np.maximum(self.lengths - 1, 1))
        worst = np.minimum(worst, returns[~self.failed].min(initial=np.inf))
        return np.where(self.failed, worst, returns)

    def describe_first_failure(self) -> str:
        """Returns a message with the step and the value of the first failure."""
        episode = self.failed.argmax()
        step = self.lengths[episode] - 1
        for name, values in (
            ("first observation", self.observations[episode, 0]),
            ("policy's action", self.actions[episode, step]),
            ("observation", self.observations[episode, step + 1]),
            ("reward", self.rewards[episode, step, None]),
        ):
            if len(invalid := values[~(np.abs(values.astype(float)) < MAX_MAGNITUDE)]):
                return f"In episode {episode}, at step {step}, the {name} holds {invalid[0]:g}."
        return f"In episode {episode}, at step {step}, a number is too large."

    def to_episodes(self) -> Episodes:
        """The episodes that did not fail."""
        if self.failed.all():
            raise RunError(
                f"All {len(self.failed)} episodes of a rollout gave NaN or infinity. "
                + self.describe_first_failure()
            )
        valid_indices = np.flatnonzero(~self.failed)
        is_valid = (np.arange(self.rewards.shape[1]) < self.lengths[:, None]) & ~self.failed[
            :, None
        ]
        return Episodes(
            self.observations[:, :-1][is_valid],
            self.actions[is_valid],
            self.rewards[is_valid],
            self.lengths[valid_indices].astype(np.int64),
            self.terminated[valid_indices],
            self.observations[valid_indices, self.lengths[valid_indices]],
            allowed=None if self.allowed is None else self.allowed[is_valid],
        )
