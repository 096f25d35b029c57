"""Makes every policy of any method keep to the run's action limits."""

from dataclasses import dataclass, replace

from jax import Array

from dt_jax.algorithms.base import map_policies
from dt_jax.common.action_limits import ActionLimits
from dt_jax.common.agent import Agent, Budget, Phase, Policy, TrainState


@dataclass(frozen=True)
class LimitedAgent:
    agent: Agent
    limits: ActionLimits

    def init(self, key: Array) -> TrainState:
        return self.agent.init(key)

    def phases(self, budget: Budget) -> tuple[Phase, ...]:
        return tuple(map_policies(phase, self._wrap_policy) for phase in self.agent.phases(budget))

    def _wrap_policy(self, policy: Policy) -> Policy:
        return replace(policy, limits=self.limits)
