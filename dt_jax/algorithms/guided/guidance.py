"""Q-guidance: twin critics improve a transformer policy, regularized by behavior cloning.

There are three copies of the policy's parameters. `actor` is trained, `average` is its EMA, and
`policy` is deployed. A window has L steps, of which the actor sees the last P, as at inference.

The critics have LayerNorm, as in ReBRAC. They see no context, which makes them far cheaper than the
transformer. An actor-critic occasionally collapses, so online, `average` is deployed only after it
wins a candidate evaluation. Those episodes have no exploration noise, and give no reported score.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from dt_jax.algorithms.losses import bellman, imitation
from dt_jax.common.action_limits import ActionLimits
from dt_jax.common.agent import (
    Budget,
    CandidateEvaluation,
    Collection,
    Objective,
    Phase,
    Policy,
    TrainState,
)
from dt_jax.common.batch import GoalSpec, Window, WindowSpec
from dt_jax.common.rng import Noise
from dt_jax.common.spaces import ActionSpace, ObservationSpace
from dt_jax.common.types import Metrics, Params
from dt_jax.config.validation import Count, Fraction, NonNegative, Positive, Size
from dt_jax.models import functional
from dt_jax.models.critics import TwinQ
from dt_jax.models.distributions import ActionDistribution, MixedDistribution
from dt_jax.optimizers.optimizer import Optimizer
from dt_jax.optimizers.packing import compute_moving_average

_TARGET_NOISE = 0.1  # which smooths the critics' targets over nearby actions, as in TD3
_SATURATION_COST = 1e-3  # of outputs before the tanh, so that its gradient never vanishes
_TYPICAL_VALUE = 3.0  # in the critics' own units
_SHARPNESS = 5.0  # the inverse temperature of discrete advantages, at a guidance weight of 1
_MAX_WEIGHT = 20.0
_EPSILON = 1e-12


@dataclass(frozen=True)
class GuidanceConfig:
    pull: NonNegative = 0.9  # the guidance weight offline, against behavior cloning
    online_pull: NonNegative = 1.0  # the same in fine-tuning
    ramp_updates: Size = 5000  # over which the guidance weight rises from 0
    lookahead: Size = 3  # the most logged rewards in one critic's target
    discount: Fraction = 0.99  # the discount, gamma
    critic_layers: Size = 3  # hidden layers of each critic
    critic_width: Size = 256  # of each hidden layer
    critic_learning_rate: NonNegative = 3e-4  # of the critics' Adam
    target_rate: Fraction = 0.005  # tau, the rate at which the targets follow
    actor_every: Size = 2  # the critics' updates for each of the actor's
    average_rate: Fraction = 0.005  # at which the averaged weights follow the actor's
    online_learning_rate: NonNegative = 1e-4  # of the actor's Adam in fine-tuning
    critic_warmup_updates: Count = 1000  # that the critics make alone, before fine-tuning
    updates_per_step: Positive = 1.0  # for each online step
    exploration_noise: NonNegative = (
        0.15  # a deviation, or the probability of a random discrete action
    )
    trial_steps: Size = 8000  # the size of a candidate evaluation
    steps_between_trials: Size = 8000  # of exploration


class GuidedActor(Protocol):
    """The policy that `QGuidance` trains. It reads its parameters from `params["policy"]`."""

    @property
    def observation_space(self) -> ObservationSpace: ...
    @property
    def action_space(self) -> ActionSpace: ...
    @property
    def goal(self) -> GoalSpec | None: ...

    def create_policy(self) -> Policy:
        """Returns the policy, without exploration noise."""

    def predict_actions(
        self, params: Params, window: Window, noise: Noise, *, playing: bool
    ) -> ActionDistribution:
        """Returns pi [B, P, A] without dropout; with `playing`, only the last step's."""


def _with_policy_from(params: Params, group: str) -> Params:
    return params | {"policy": params[group]}


def _take_last_steps(window: Window, steps: int) -> Window:
    return jax.tree.map(lambda field: field[:, -steps:], window)


@dataclass(frozen=True)
class QGuidance:
    actor: GuidedActor
    settings: GuidanceConfig
    horizon: int
    limits: ActionLimits | None = None

    @property
    def has_rate_limit(self) -> bool:
        return self.limits is not None and self.limits.has_rate_limit

    @property
    def critic(self) -> TwinQ:
        size = self.settings.critic_width, self.settings.critic_layers
        return TwinQ(*size, self.actor.observation_space, layer_norm=True)

    @property
    def is_discrete(self) -> np.ndarray:
        return self.actor.action_space.is_discrete

    def merge_actions(self, continuous: Array, discrete: Array) -> Array:
        """Returns the continuous columns of `continuous` with the others of `discrete`."""
        if self.actor.action_space.is_mixed:
            return jnp.where(self.is_discrete, discrete, continuous)
        return discrete if self.is_discrete.all() else continuous

    @property
    def context(self) -> int:
        return self.actor.create_policy().context

    @property
    def window(self) -> WindowSpec:
        steps = max(self.settings.lookahead, self.context)
        stack = self.actor.observation_space.stack
        return WindowSpec(
            steps,
            transitions=True,
            stack=stack,
            hindsight=bool(self.actor.goal),
            previous_actions=self.has_rate_limit,
        )

    def init(self, key: Array, state: TrainState) -> TrainState:
        """Adds the critics, the actor's copies and their optimizers to `state`."""
        observations = functional.create_dummy_input(self.actor.observation_space.stacked_size)
        actions = functional.create_dummy_input(self.actor.action_space.feature_size)
        critic = functional.init_params(self.critic, key, observations, actions)
        params = self.reset_actor(state.params) | {
            "critic": critic,
            "target_critic": critic,
            # A running mean sets the critics' units, since no reward may be known at the start.
            "reward_square": jnp.zeros(()),
            "pull": jnp.zeros(()),
        }
        optimizers = {
            "critic": Optimizer(0.0).init({"critic": critic}),
            "online": Optimizer(0.0).init({"actor": params["actor"]}),
        }
        return TrainState(params, state.optimizers | optimizers)

    def reset_actor(self, params: Params) -> Params:
        return params | {"actor": params["policy"], "average": params["policy"]}

    def compute_q_values(self, critic: Params, observations: Array | None, actions: Array) -> Any:
        """Returns both critics' Q, [2, B, ...]."""
        features = self.actor.action_space.to_features(actions)
        return functional.apply_module(self.critic, critic, observations, features)

    # The critics.

    def compute_next_value(self, params: Params, window: Window, noise: Noise) -> Array:
        """Returns the minimum target Q [B] of the actor's action after the window."""
        assert window.next_observations is not None
        next_window = window._replace(
            observations=window.next_observations,
            actions=jnp.roll(window.actions, -1, axis=1),  # the newest is never read
            timesteps=window.timesteps + 1,
            allowed=window.next_allowed,
            later_observations=None,  # the critics evaluate the policy for its desired goal
        )
        context = _take_last_steps(next_window, self.context)
        action = self.actor.predict_actions(
            _with_policy_from(params, "actor"), context, noise, playing=True
        ).mode()
        jitter = _TARGET_NOISE * noise.fold("target").normal(*action.shape[1:])
        action = self.merge_actions(jnp.clip(action + jitter, -1, 1), action)
        if self.limits:
            action = self.limits.clip(action, window.actions[:, -1:])
        return self.compute_q_values(
            params["target_critic"], context.observations[:, -1:], action
        ).min(0)[:, 0]

    def critic_loss(
        self, params: Params, window: Window, noise: Noise, means: Metrics
    ) -> tuple[Array, Metrics]:
        """Returns sum_i (Q_i(s_t, a_t) - y_t)^2, with the n-step target y_t up to the window's end.

        Over all the windows that hold a step, n is uniform from 1 to `lookahead`. Rewards then
        propagate faster than with n = 1, and the actor runs only once per window.
        """
        assert window.rewards is not None and window.terminals is not None
        settings, steps, mean_square = self.settings, window.mask.shape[1], params["reward_square"]
        effective_horizon = min(self.horizon, 1 / (1 - settings.discount))
        unit = jnp.sqrt(mean_square) * effective_horizon / _TYPICAL_VALUE
        rewards = jnp.where(unit > 0, window.rewards / unit, 0)
        ends = window.terminals[:, -1]
        targets = [jnp.where(ends, 0, self.compute_next_value(params, window, noise))]
        for step in reversed(range(steps)):
            targets.append(rewards[:, step] + settings.discount * targets[-1])
        target = stop_gradient(jnp.stack(targets[:0:-1], axis=1))

        # A window that ends its episode also stands for the longer ones that cannot be rendered.
        # Otherwise the episodes that survive would be counted more often.
        longer = settings.lookahead - jnp.arange(steps)[::-1]
        weight = jnp.where(ends[:, None], longer, 1) * (longer > 0)
        values = self.compute_q_values(params["critic"], window.observations, window.actions)
        error = weight * jnp.square(values - target).sum(0)
        return error, {"value": values.mean(0)}

    def compute_reward_squares(self, params: Params, window: Window, noise: Noise) -> Metrics:
        return {"reward_square": jnp.square(jnp.asarray(window.rewards))}

    def track_rewards(self, state: TrainState, means: Metrics) -> TrainState:
        """Keeps the mean square of the rewards over all the critics' updates so far."""
        mean, updates = state.params["reward_square"], state.optimizers["critic"]["count"]
        mean += (means["reward_square"] - mean) / updates
        return state._replace(params=state.params | {"reward_square": mean})

    def update_critics(self, state: TrainState, gradients: Params) -> TrainState:
        state = Optimizer(self.settings.critic_learning_rate).step(state, "critic", gradients)
        return bellman.polyak_update(state, self.settings.target_rate)

    # The actor. Each function gives [B, L], with zeros before the last P steps.

    def _pad_to_window(self, values: Metrics, window: Window) -> Metrics:
        before = window.mask.shape[1] - self.context
        return {name: jnp.pad(value, ((0, 0), (before, 0))) for name, value in values.items()}

    def _predict_actions(self, params: Params, window: Window, noise: Noise) -> tuple[Window, Any]:
        context = _take_last_steps(window, self.context)
        return context, self.actor.predict_actions(
            _with_policy_from(params, "actor"), context, noise, playing=False
        )

    def _compute_advantage(
        self, params: Params, context: Window, predicted: ActionDistribution
    ) -> Array:
        """Returns Q(logged discrete columns) - Q(actor's discrete columns).

        The continuous columns are the logged ones, or under limits those that would be executed.
        """
        continuous = context.actions
        if self.limits:
            continuous = self.limits.clip(stop_gradient(predicted.mode()), context.previous_actions)
        logged_values, actor_values = (
            self.compute_q_values(
                params["critic"], context.observations, self.merge_actions(continuous, discrete)
            ).mean(0)
            for discrete in (context.actions, predicted.mode())
        )
        return logged_values - actor_values

    def compute_actor_scales(self, params: Params, window: Window, noise: Noise) -> Metrics:
        """Returns the squared normalizer of each term of the actor's loss."""
        context, predicted = self._predict_actions(params, window, noise)
        squares = {}
        if self.is_discrete.any():
            squares["advantage"] = jnp.square(self._compute_advantage(params, context, predicted))
            squares["steps"] = jnp.ones(context.mask.shape)
        if not self.is_discrete.all():
            slope = jax.grad(
                lambda actions: (
                    self.compute_q_values(params["critic"], context.observations, actions)
                    .min(0)
                    .sum()
                )
            )(context.actions)
            error = self.merge_actions(predicted.mode(), context.actions) - context.actions
            squares |= {"slope": jnp.square(slope).sum(-1), "error": jnp.square(error).sum(-1)}
        return self._pad_to_window(squares, window)

    def actor_loss(
        self, params: Params, window: Window, noise: Noise, squares: Metrics
    ) -> tuple[Array, Metrics]:
        """Returns |pi(s) - a|^2 / (2 c_1) - weight * Q(s, pi(s)) / c_2, for continuous actions.

        c_1 and c_2 scale each term's gradient to a norm of 1, so the guidance weight does not
        depend on the reward scale or the horizon. Discrete columns use advantage-weighted cloning.
        """
        context, predicted = self._predict_actions(params, window, noise)
        size = {name: jnp.sqrt(square + _EPSILON) for name, square in squares.items()}
        terms: Metrics = {}
        losses = []
        if self.is_discrete.any():  # reweighting logged actions never favors an unseen one
            advantage = (
                self._compute_advantage(params, context, predicted)
                * size["steps"]
                / size["advantage"]
            )
            log_weight = jnp.minimum(_SHARPNESS * params["pull"] * advantage, math.log(_MAX_WEIGHT))
            terms["action_nll"] = nll = -self._compute_discrete_log_prob(predicted, context.actions)
            losses.append(stop_gradient(jnp.exp(log_weight)) * nll)
        if not self.is_discrete.all():
            actions = predicted.mode()
            terms["action_error"] = error = jnp.square(
                self.merge_actions(actions, context.actions) - context.actions
            ).sum(-1)
            if self.limits:  # Q's slope at the executed action, by a straight-through gradient
                permitted = self.limits.clip(actions, context.previous_actions)
                actions += stop_gradient(permitted - actions)
            value = self.compute_q_values(params["critic"], context.observations, actions).min(0)
            gain = params["pull"] * (value - stop_gradient(value)) / size["slope"]
            saturation = _SATURATION_COST * jnp.square(self._get_pre_tanh_mean(predicted)).sum(-1)
            losses.append(error / (2 * size["error"]) - gain + saturation)
        terms = self._pad_to_window(terms | {"loss": sum(losses[1:], losses[0])}, window)
        return terms.pop("loss"), terms

    def _compute_discrete_log_prob(self, predicted: ActionDistribution, actions: Array) -> Array:
        if not isinstance(predicted, MixedDistribution):
            return predicted.log_prob(actions)
        (columns,) = np.nonzero(self.is_discrete)
        return MixedDistribution(tuple(predicted.columns[i] for i in columns)).log_prob(
            actions[..., columns]
        )

    def _get_pre_tanh_mean(self, predicted: Any) -> Array:
        """Returns the continuous columns before their tanh."""
        if not isinstance(predicted, MixedDistribution):
            return predicted.base.mean
        (columns,) = np.nonzero(~self.is_discrete)
        return jnp.concatenate([predicted.columns[i].base.mean for i in columns], axis=-1)

    def create_objective(self, actor_update: Callable[..., TrainState] | None) -> Objective:
        """Returns the critics' objective, followed by the actor's if there is an `actor_update`."""
        fold = self.actor.create_policy().prepare
        critics = Objective(
            self.window,
            self.critic_loss,
            self.update_critics,
            ("critic",),
            fold,
            statistics=self.compute_reward_squares,
            track=self.track_rewards,
        )
        if actor_update is None:
            return critics
        actor = Objective(
            self.window,
            self.actor_loss,
            actor_update,
            ("actor",),
            fold,
            statistics=self.compute_actor_scales,
        )
        return replace(critics, then=actor, then_every=self.settings.actor_every)

    def update_average(
        self, state: TrainState, target_weight: float, average_group: str
    ) -> TrainState:
        """Moves `average_group` towards the actor, and the guidance weight towards its target."""
        settings, params = self.settings, state.params
        max_change = (
            max(target_weight, settings.pull) * settings.actor_every / settings.ramp_updates
        )
        moved = {
            average_group: compute_moving_average(
                params["actor"], params[average_group], settings.average_rate
            ),
            "pull": params["pull"]
            + jnp.clip(target_weight - params["pull"], -max_change, max_change),
        }
        return state._replace(params=params | moved)

    # Online.

    def update_actor_online(self, state: TrainState, gradients: Params) -> TrainState:
        optimizer = Optimizer(self.settings.online_learning_rate, clip_norm=1.0, warmup_updates=100)
        state = optimizer.step(state, "online", gradients)
        return self.update_average(state, self.settings.online_pull, "average")

    def select_exploratory_action(self, params: Params, window: Window, noise: Noise) -> Window:
        """Adds Gaussian noise to the actor's action, and is epsilon-greedy in discrete columns."""
        window = self.actor.create_policy().choose(
            _with_policy_from(params, "actor"), window, noise
        )
        action, noise_scale = window.actions[:, -1], self.settings.exploration_noise
        noise = noise.fold("exploration")
        size = action.shape[-1]
        counts = np.array(self.actor.action_space.counts)
        random = jnp.floor(noise.fold("choice").uniform(size) * counts)
        if window.allowed is not None:
            random = imitation.sample_allowed_action(window.allowed, self.actor.action_space, noise)
        discrete = jnp.where(noise.uniform(size) < noise_scale, random, action)
        jittered = jnp.clip(action + noise_scale * noise.normal(size), -1, 1)
        return window.with_last_action(self.merge_actions(jittered, discrete))

    def select_average_action(self, params: Params, window: Window, noise: Noise) -> Window:
        return self.actor.create_policy().choose(
            _with_policy_from(params, "average"), window, noise
        )

    def deploy_average(self, params: Params) -> Params:
        return _with_policy_from(params, "average")

    def create_online_phases(self, budget: Budget) -> tuple[Phase, ...]:
        """The critics are first trained alone, since untrained ones would degrade the actor."""
        if not budget.env_steps:
            return ()
        settings, deployed = self.settings, self.actor.create_policy()
        half = min(max(settings.trial_steps // self.horizon // 2, 2), 100)
        evaluation = CandidateEvaluation(
            replace(deployed, choose=self.select_average_action),
            self.deploy_average,
            half,
            settings.steps_between_trials,
            # With a small budget, the last evaluation would leave the actor no time to learn.
            last_from=max(budget.env_steps - 2 * half * self.horizon, budget.env_steps * 3 // 4),
        )
        explorer = replace(deployed, choose=self.select_exploratory_action)
        warmup = Phase(
            "warmup",
            self.create_objective(None),
            deployed,
            settings.critic_warmup_updates,
            Collection(
                explorer,
                budget.warmup_steps,
                budget.parallel_episodes,
                candidate_evaluation=evaluation,
            ),
            begin=self.reset_actor,
            counts_in_decay=False,
        )
        collection = Collection(
            explorer,
            budget.env_steps,
            budget.parallel_episodes,
            updates_per_step=settings.updates_per_step,
            candidate_evaluation=evaluation,
        )
        objective = self.create_objective(self.update_actor_online)
        return warmup, Phase("finetune", objective, deployed, 0, collection, counts_in_decay=False)
