"""The small tasks on the host: in a batch, and as plain Gymnasium environments."""

from typing import Any

import gymnasium
import numpy as np

from dt_jax.common.env_protocols import StepResult
from dt_jax.envs.toy import TOYS
from dt_jax.envs.toy.base import ToyTask


class ToyBatch:
    def __init__(self, toy: ToyTask, env_count: int) -> None:
        self.env_count = env_count
        self._toy, self._states = toy, np.tile(toy.sample_start(0), (env_count, 1))

    def reset(self, env_index: int, seed: int) -> np.ndarray:
        self._states[env_index], observation = self._toy.reset(self._toy.sample_start(seed))
        return observation

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        self._states[env_indices], outcome = self._toy.step(self._states[env_indices], actions)
        return outcome

    def close(self) -> None:
        pass


class ToyEnv(gymnasium.Env):
    def __init__(self, name: str) -> None:
        self._toy = toy = TOYS[name]
        self._state, observation = toy.reset(toy.sample_start(0))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, observation.shape)
        if toy.choices:
            self.action_space = gymnasium.spaces.Discrete(toy.choices)
        else:
            self.action_space = gymnasium.spaces.Box(-1, 1, (toy.action_size,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        start = np.asarray(self._toy.sample_state(self.np_random), np.float32)
        self._state, observation = self._toy.reset(start)
        return observation.astype(np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._state, (observation, reward, ended, *_) = self._toy.step(
            self._state, np.ravel(action)
        )
        return observation.astype(np.float32), float(reward), bool(ended), False, {}
