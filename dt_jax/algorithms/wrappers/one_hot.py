"""Appends a one-hot encoding of each Discrete observation column, for any method.

The dataset and a policy's context keep the one normalized column, which is far smaller.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from dt_jax.algorithms.base import Problem
from dt_jax.algorithms.wrappers.window_transform import transform_phase
from dt_jax.common.agent import Agent, Budget, Phase, TrainState
from dt_jax.common.batch import Window
from dt_jax.common.normalization import Normalizer
from dt_jax.common.spaces import one_hot


class _Column(NamedTuple):
    position: int
    value_count: int
    # A normalized value times `gain`, plus `offset`, is its index among the column's values.
    gain: float
    offset: float


@dataclass(frozen=True)
class OneHotEncoding:
    columns: tuple[_Column, ...]
    observation_size: int  # of one frame, before the encoding is appended

    @classmethod
    def from_normalizer(cls, normalizer: Normalizer, observation_size: int) -> Self:
        mean, std = normalizer.observation_mean, normalizer.observation_std
        columns = (
            _Column(position, count, float(std[position]), float(mean[position] - start))
            for position, start, count in normalizer.discrete_columns.tolist()
        )
        return cls(tuple(columns), observation_size)

    @property
    def encoded_size(self) -> int:
        return self.observation_size + sum(column.value_count for column in self.columns)

    def __call__(self, window: Window) -> Window:
        names = "observations", "next_observations", "later_observations"
        fields = jax.tree.map(self._encode, {name: getattr(window, name) for name in names})
        return window._replace(**fields, future=window.future and self(window.future))

    def _encode(self, stacks: Array) -> Array:
        frames = stacks.reshape(*stacks.shape[:2], -1, self.observation_size)
        encodings = (
            one_hot(jnp.round(frames[..., position : position + 1] * gain + offset), count)
            for position, count, gain, offset in self.columns
        )
        return jnp.concatenate([frames, *encodings], axis=-1).reshape(*stacks.shape[:2], -1)


@dataclass(frozen=True)
class OneHotAgent:
    agent: Agent
    encoding: OneHotEncoding

    def init(self, key: Array) -> TrainState:
        return self.agent.init(key)

    def phases(self, budget: Budget) -> tuple[Phase, ...]:
        return tuple(transform_phase(phase, self.encoding) for phase in self.agent.phases(budget))


def wrap_with_one_hot(
    build_agent: Callable[[Problem], Agent], normalizer: Normalizer, problem: Problem
) -> OneHotAgent:
    encoding = OneHotEncoding.from_normalizer(normalizer, problem.observation_space.size)
    space = replace(problem.observation_space, size=encoding.encoded_size)
    goal = problem.goal and replace(problem.goal, observation_size=space.size)
    return OneHotAgent(build_agent(replace(problem, observation_space=space, goal=goal)), encoding)
