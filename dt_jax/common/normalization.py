"""Converts between the user's units and the model's. A run fixes this when it starts."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dt_jax.common.history_features import HistoryFeatures
from dt_jax.common.spaces import ActionSpace, ObservationSpace
from dt_jax.common.types import ArrayLike

# The checkpoint key of each array field of `Normalizer`, `GoalColumns` and `DataSupport`.
_KEYS = {
    "observation_mean": "observation_mean",
    "observation_std": "observation_std",
    "reward_scale": "reward_scale",
    "reward_limit": "reward_limit",
    "reward_delay": "reward_delay",
    "reset_period": "period",
    "lacks_rewards": "unpaid",
    "masked": "masked",
    "bootstrap_weights": "leftover_weights",
    "discrete_columns": "discrete_columns",
}
_GOAL_KEYS = ("goal_columns", "goal_sources", "goal_values")
_SUPPORT_KEYS = ("observation_range", "cluster_centres", "cluster_shapes")


class GoalColumns(NamedTuple):
    """Where a goal's G values are in an observation. Without goals, every field is None."""

    achieved: ArrayLike = None  # [G], column indices
    desired: ArrayLike = None  # [G], column indices, if the observation holds the desired goal
    desired_values: ArrayLike = None  # [G], if the desired goal is constant

    @property
    def is_required(self) -> bool:
        """Whether the policy has no default goal, so that each episode must be given one."""
        has_default = self.desired is not None or self.desired_values is not None
        return self.achieved is not None and not has_default


class DataSupport(NamedTuple):
    """The region that the logged observations cover, for out-of-distribution detection."""

    observation_range: ArrayLike = None  # [2, O], the minimum and the maximum
    cluster_centers: ArrayLike = None  # [G, O]
    cluster_shapes: ArrayLike = None  # [G, O, O], which map an offset into the unit ball


class Normalizer(NamedTuple):
    """The spaces and `history_features` are static in a compiled function; the rest is traced.

    A flag is an array if it is set and None otherwise, so that it is part of the tree's structure.
    """

    observation_space: ObservationSpace  # of one raw observation
    action_space: ActionSpace
    observation_mean: ArrayLike  # [O]
    observation_std: ArrayLike  # [O]
    reward_scale: ArrayLike  # [], the divisor of rewards and returns
    history_features: HistoryFeatures = HistoryFeatures(0)  # appended to each observation
    reward_limit: ArrayLike = None  # [], the magnitude that rewards are clipped to
    reward_delay: ArrayLike = None  # flag: an episode's rewards all come at its end
    reset_period: ArrayLike = None  # [], the steps after which a policy resets itself
    lacks_rewards: ArrayLike = None  # flag: the data had no rewards, which the method could use
    masked: ArrayLike = None  # flag: the data had action masks
    bootstrap_weights: ArrayLike = None  # of the value function at the cuts between segments
    discrete_columns: ArrayLike = None  # [D, 3]: the index, first value and value count of each
    goal: GoalColumns = GoalColumns()
    support: DataSupport = DataSupport()

    @classmethod
    def create_identity(cls, observation_size: int, action_space: ActionSpace) -> "Normalizer":
        """Returns a normalizer for vectors and rewards that are already normalized."""
        moments = np.zeros(observation_size), np.ones(observation_size)
        return cls(ObservationSpace(observation_size), action_space, *moments, np.float64(1))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays that a checkpoint stores."""
        arrays = {key: getattr(self, name) for name, key in _KEYS.items()}
        arrays |= zip(_GOAL_KEYS + _SUPPORT_KEYS, self.goal + self.support, strict=True)
        arrays["memory_steps"] = self.history_features.steps or None
        arrays |= self.observation_space.to_arrays() | self.action_space.to_arrays()
        return {key: np.asarray(value) for key, value in arrays.items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike]) -> "Normalizer":
        return cls(
            ObservationSpace.from_arrays(arrays),
            ActionSpace.from_arrays(arrays),
            history_features=HistoryFeatures(int(arrays.get("memory_steps", 0))),
            goal=GoalColumns(*map(arrays.get, _GOAL_KEYS)),
            support=DataSupport(*map(arrays.get, _SUPPORT_KEYS)),
            **{name: arrays[key] for name, key in _KEYS.items() if key in arrays},
        )

    @property
    def input_size(self) -> int:
        """The size of a network's input at one step: the observation and any history features."""
        size = self.observation_space.size
        return size + self.history_features.get_size(size + self.action_space.feature_size)

    def normalize_observations(self, observations: ArrayLike) -> ArrayLike:
        return (observations - self.observation_mean) / self.observation_std

    def apply_goals(self, goals: ArrayLike, observations: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        """Writes raw `goals` [B, G] into raw `observations` [B, O], and normalizes the goals.

        Where `goals` are NaN, the default desired goal is used.
        """
        xp, (achieved, desired, desired_values) = goals.__array_namespace__(), self.goal
        if desired_values is not None:
            goals = xp.where(goals == goals, goals, desired_values)
        if desired is not None:
            goals = xp.where(goals == goals, goals, observations[:, desired])
            is_desired = np.arange(len(self.observation_mean))[:, None] == desired
            observations = xp.where(is_desired.any(1), goals[:, is_desired.argmax(1)], observations)
        mean, std = self.observation_mean[achieved], self.observation_std[achieved]
        return observations, (goals - mean) / std

    def get_effective_rewards(self, rewards: ArrayLike) -> ArrayLike:
        """Returns what raw `rewards` subtract from the return-to-go: nothing, if delayed."""
        if self.reward_delay is not None:
            return 0 * rewards
        if self.reward_limit is None:
            return rewards
        return rewards.clip(-self.reward_limit, self.reward_limit)
