"""Hindsight goal relabeling for a reward-based method (Andrychowicz et al., 2017).

The goal is appended to each observation as G columns. A method that learns values gets a reward of
1 for a step that ends at the goal. A return-conditioned method gets zero returns, and imitates the
actions that led to the goal.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array

from dt_jax.algorithms.base import Problem
from dt_jax.algorithms.wrappers.window_transform import transform_phase
from dt_jax.common.agent import Agent, Budget, Phase, TrainState
from dt_jax.common.batch import GoalSpec, Window, WindowSpec
from dt_jax.common.errors import UserError


def wrap_with_goals(
    build_agent: Callable[[Problem], Agent], problem: Problem
) -> "GoalConditionedAgent":
    goal, space = problem.goal, problem.observation_space
    assert goal is not None
    if space.image_shape:
        space = replace(space, image_shape=(), image_parts=((0, space.image_shape),))
    space = replace(space, size=space.size + len(goal.achieved))
    agent = build_agent(replace(problem, observation_space=space, goal=None))
    return GoalConditionedAgent(agent, goal)


@dataclass(frozen=True)
class GoalConditionedAgent:
    agent: Agent
    goal: GoalSpec

    def init(self, key: Array) -> TrainState:
        return self.agent.init(key)

    def phases(self, budget: Budget) -> tuple[Phase, ...]:
        return tuple(map(self._wrap_phase, self.agent.phases(budget)))

    def _wrap_phase(self, phase: Phase) -> Phase:
        if phase.relabel or phase.objective.window.ends_with_episode:
            raise UserError(
                "This method learns from the returns of whole episodes, and a goal has none. "
                "Leave data.achieved_goal empty, or use flow_pdt."
            )
        return transform_phase(phase, _GoalRelabeling(self.goal), WindowSpec.with_goals)


def relabel_window(window: Window, goal: GoalSpec) -> Window:
    """Returns `window` with goals appended to its observations, and with goal rewards."""
    goals = goal.get_goals(window)

    def append_goals(stacks: Array) -> Array:
        frames = stacks.reshape(*stacks.shape[:2], -1, goal.observation_size)
        repeated = jnp.broadcast_to(goals[:, :, None], (*frames.shape[:3], goals.shape[-1]))
        return jnp.concatenate([frames, repeated], axis=-1).reshape(*stacks.shape[:2], -1)

    relabeled = window._replace(
        observations=append_goals(window.observations), returns=0 * window.returns
    )
    if window.next_observations is None:
        return relabeled
    rewards = goal.is_reached(window.next_observations, goals).astype(jnp.float32)
    return relabeled._replace(
        next_observations=append_goals(window.next_observations), rewards=rewards
    )


@dataclass(frozen=True)
class _GoalRelabeling:
    goal: GoalSpec

    def __call__(self, window: Window) -> Window:
        return relabel_window(window, self.goal)
