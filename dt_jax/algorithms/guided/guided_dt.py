"""A Decision Transformer guided by twin critics, after QCS (Kim et al.) and QT (Hu et al., 2024).

A high return may be due to stochasticity, whereas the critics take expectations. The return tokens
are therefore masked, or hold a goal if the config names one. It trains offline, and continues
online if it has a budget of steps.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array

from dt_jax.algorithms.base import Method, Problem
from dt_jax.algorithms.guided.guidance import GuidanceConfig, QGuidance
from dt_jax.common.agent import Budget, Phase, Policy, TrainState
from dt_jax.common.batch import GoalSpec, Window, create_empty_window
from dt_jax.common.errors import UserError
from dt_jax.common.rng import Noise
from dt_jax.common.spaces import ActionSpace, ObservationSpace
from dt_jax.common.types import Params
from dt_jax.config.settings import TransformerSettings
from dt_jax.models import functional
from dt_jax.models.decision_transformer import DecisionTransformer
from dt_jax.models.transformer import TransformerConfig
from dt_jax.optimizers.optimizer import Optimizer


@dataclass(frozen=True)
class ReturnlessActor:
    observation_space: ObservationSpace
    action_space: ActionSpace
    transformer: TransformerConfig
    context: int
    goal: GoalSpec | None = None

    @property
    def network(self) -> DecisionTransformer:
        spaces = self.observation_space, self.action_space
        return DecisionTransformer(
            self.transformer, 0, *spaces, is_stochastic=True, mask_returns=True, goal=self.goal
        )

    def predict_actions(
        self, params: Params, window: Window, noise: Noise, *, playing: bool
    ) -> Any:
        return functional.apply_module(self.network, params["policy"], window, playing=playing)

    def select_action(self, params: Params, window: Window, noise: Noise) -> Window:
        window = self.network.cache_image_features(params["policy"], window)
        actions = self.predict_actions(params, window, noise, playing=True)
        return window.with_last_action(actions.mode()[:, -1])

    def create_policy(self) -> Policy:
        return self.network.create_policy(self.select_action, self.context)


@dataclass(frozen=True)
class GuidedDTAgent:
    actor: ReturnlessActor
    guide: QGuidance
    optimizer: Optimizer

    @property
    def network(self) -> DecisionTransformer:
        return self.actor.network

    def init(self, key: Array) -> TrainState:
        actor_key, critic_key = jax.random.split(key)
        size = self.actor.observation_space.stacked_size
        window = create_empty_window(1, 1, size, self.actor.action_space.size)
        policy = functional.init_params(self.actor.network, actor_key, window)
        state = TrainState({"policy": policy}, {"model": self.optimizer.init({"actor": policy})})
        return self.guide.init(critic_key, state)

    def update_actor_offline(self, state: TrainState, gradients: Params) -> TrainState:
        """Offline there is no candidate evaluation, so the EMA is deployed directly."""
        state = self.optimizer.step(state, "model", gradients)
        return self.guide.update_average(state, self.guide.settings.pull, "policy")

    def phases(self, budget: Budget) -> tuple[Phase, ...]:
        offline = Phase(
            "offline",
            self.guide.create_objective(self.update_actor_offline),
            self.actor.create_policy(),
            budget.offline_updates,
            begin=self.guide.reset_actor,
        )
        return offline, *self.guide.create_online_phases(budget)


@dataclass(frozen=True)
class GuidedDTSettings(TransformerSettings):
    guidance: GuidanceConfig = GuidanceConfig()


def _build_agent(settings: GuidedDTSettings, problem: Problem) -> GuidedDTAgent:
    assert problem.transformer is not None
    steps = min(settings.model.context, settings.model.play_context)
    spaces = problem.observation_space, problem.action_space
    actor = ReturnlessActor(*spaces, problem.transformer, steps, problem.goal)
    optimizer = problem.optimizer.with_update_interval(settings.guidance.actor_every)
    # With goals and no rewards, the critics have no signal until the online phase.
    guidance = settings.guidance if problem.has_rewards else replace(settings.guidance, pull=0.0)
    return GuidedDTAgent(
        actor, QGuidance(actor, guidance, problem.longest_episode, problem.limits), optimizer
    )


def _check_settings(settings: GuidedDTSettings) -> None:
    if settings.model.dropout:
        raise UserError(
            "Guided DT trains the policy that it deploys, so model.dropout must be 0, not "
            f"{settings.model.dropout}."
        )


METHOD = Method(
    name="guided_dt",
    title="Guided DT",
    settings=GuidedDTSettings,
    build=_build_agent,
    online="optional",
    check=_check_settings,
    takes_images=True,
    takes_allowed=True,
    takes_mixed=True,
    takes_goal=True,
    buffer_starts_with_data=lambda settings: True,
)
