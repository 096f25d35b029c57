"""Critics of whole chunks of actions, which learn a task from logs as IQL's do.

Q(s, chunk) regresses on the chunk's discounted rewards plus V after it, and V on an upper expectile
of Q. Neither asks for the value of an unlogged action, except that V learns from chunks that are
clipped to any action limits. Here s is the last K observations.

No update draws from the flow, which would take hundreds of its passes for each row. The critics
alone see a goal, so one pretraining serves every task and every goal.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dt_jax.algorithms.losses import bellman
from dt_jax.common.action_limits import ActionLimits
from dt_jax.common.agent import TrainState
from dt_jax.common.batch import GoalSpec, Window, WindowSpec
from dt_jax.common.rng import Noise
from dt_jax.common.spaces import ActionSpace, ObservationSpace
from dt_jax.common.types import Metrics, Params
from dt_jax.config.validation import Count, Fraction, NonNegative, Size
from dt_jax.models import functional
from dt_jax.models.critics import TwinQ
from dt_jax.models.mlp import MLP
from dt_jax.optimizers.optimizer import Optimizer

TRAINED = ("critic", "value")
GROUPS = (*TRAINED, "target_critic", "reward_moments")
_MOMENTS = ("paid", "lost", "paid_paid", "paid_lost", "lost_lost")


@dataclass(frozen=True)
class ChunkCriticsConfig:
    updates: Count = 500_000  # after pretraining, if there are rewards
    goal_updates: Count = 1_000_000  # in their place, if there are goals
    layers: Size = 4  # hidden layers of each critic
    width: Size = 512  # of each hidden layer
    learning_rate: NonNegative = 3e-4  # of their Adam, before its cosine decay
    discount: Fraction = 0.995  # gamma, for one step
    expectile: Fraction | None = None  # tau, that of Q which V learns; None follows the task
    target_rate: Fraction = 0.005  # the rate at which the targets follow


class Chunk(NamedTuple):
    """The H steps from a window's last one. Those that cross an episode's end hold its outcome."""

    actions: Array  # [B, H, A]; the last real one stands for any after the episode's end
    steps: Window  # [B, H], padded on the right

    @classmethod
    def from_window(cls, window: Window) -> "Chunk":
        current = window._replace(future=None, later_observations=None)
        steps = jax.tree.map(
            lambda current_field, future_field: jnp.concatenate(
                [current_field[:, -1:], future_field[:, :-1]], 1
            ),
            current,
            window.future,
        )
        indices = jnp.minimum(jnp.arange(steps.mask.shape[1]), steps.mask.sum(1, keepdims=True) - 1)
        return cls(jnp.take_along_axis(steps.actions, indices[..., None], 1, mode="clip"), steps)


def broadcast_to_steps(values: Metrics, window: Window) -> Metrics:
    """Broadcasts per-window `values` [B] to [B, K], so that short windows have full weight."""
    weight = window.mask.shape[1] / jnp.maximum(window.mask.sum(1, keepdims=True), 1)
    return {name: value[:, None] * weight * window.mask for name, value in values.items()}


@dataclass(frozen=True)
class ChunkCritics:
    observation_space: ObservationSpace  # of one step
    action_space: ActionSpace
    settings: ChunkCriticsConfig
    context: int
    chunk: int
    goal: GoalSpec | None
    limits: ActionLimits | None = None

    @property
    def has_rate_limit(self) -> bool:
        return self.limits is not None and self.limits.has_rate_limit

    @property
    def window(self) -> WindowSpec:
        spec = WindowSpec(
            self.context,
            True,
            transitions=True,
            stack=self.observation_space.stack,
            future_steps=self.chunk,
            previous_actions=self.has_rate_limit,
        )
        return spec.with_goals() if self.goal else spec

    @property
    def updates(self) -> int:
        return self.settings.goal_updates if self.goal else self.settings.updates

    def get_networks(self) -> tuple[TwinQ, MLP]:
        frames = replace(self.observation_space, stack=self.observation_space.stack * self.context)
        width, layers = self.settings.width, self.settings.layers
        return TwinQ(width, layers, frames, layer_norm=True), MLP(frames, width, layers, 1)

    def init(self, key: Array, window: Window, chunks: Array) -> TrainState:
        (critic, value), (first, second) = self.get_networks(), jax.random.split(key)
        observations, goals = _concatenate_steps(window), self._get_goals(window)
        params = {
            "critic": functional.init_params(
                critic, first, observations, self._flatten_chunks(chunks), *goals
            ),
            "value": functional.init_params(
                value, second, observations, *goals, *self._encode_previous(window.actions[:, -1])
            ),
        }
        moments = {name: jnp.zeros(()) for name in _MOMENTS}
        untrained = {"target_critic": params["critic"], "reward_moments": moments}
        optimizer = Optimizer(0.0).init(params)
        return TrainState(params | untrained, {"critic": optimizer})

    def _get_goals(self, window: Window) -> tuple[Array, ...]:
        return (self.goal.get_goals(window)[:, -1:],) if self.goal else ()

    def _encode_previous(self, actions: Array | None) -> tuple[Array, ...]:
        """Under a rate limit, V also sees the previous `actions` [B, A], and if there were any."""
        if actions is None or not self.has_rate_limit:
            return ()
        is_known = ~jnp.isnan(actions[:, :1])
        features = self.action_space.to_features(jnp.nan_to_num(actions)) * is_known
        return (jnp.concatenate([features, is_known], axis=-1)[:, None],)

    def _flatten_chunks(self, chunks: Array) -> Array:
        return self.action_space.to_features(chunks).reshape(*chunks.shape[:2], -1)

    def compute_q_values(self, critic: Params, window: Window, chunks: Array) -> Any:
        """Returns both critics' Q [2, B, N] of `chunks` [B, N, H, A] at the window's last step."""
        inputs = _concatenate_steps(window), self._flatten_chunks(chunks), *self._get_goals(window)
        return functional.apply_module(self.get_networks()[0], critic, *inputs)

    def compute_discounted_rewards(self, window: Window) -> tuple[Array, Array]:
        """Returns the chunk's discounted reward sum [B], and the discount [B] of the next value."""
        steps, discount = Chunk.from_window(window).steps, self.settings.discount
        rewards: Any = steps.rewards
        if self.goal:  # the reward is 1 for a step that ends at the goal
            rewards = self.goal.is_reached(
                jnp.asarray(steps.next_observations), *self._get_goals(window)
            )
        rewards_sum = (jnp.where(steps.mask, rewards, 0) * discount ** jnp.arange(self.chunk)).sum(
            1
        )
        has_ended = (steps.mask & jnp.asarray(steps.terminals)).any(1)
        return rewards_sum, jnp.where(has_ended, 0, discount ** steps.mask.sum(1))

    def compute_moments(self, params: Params, window: Window, noise: Noise) -> Metrics:
        rewards_sum, bootstrap_discount = self.compute_discounted_rewards(window)
        decay = 1 - bootstrap_discount
        values = rewards_sum, decay, rewards_sum * rewards_sum, rewards_sum * decay, decay * decay
        return broadcast_to_steps(dict(zip(_MOMENTS, values, strict=True)), window)

    def track_moments(self, state: TrainState, means: Metrics) -> TrainState:
        """Keeps the moments' means over all the updates so far."""
        count, old = state.optimizers["critic"]["count"], state.params["reward_moments"]
        moments = {name: old[name] + (means[name] - old[name]) / count for name in _MOMENTS}
        return state._replace(params=state.params | {"reward_moments": moments})

    def loss(
        self, params: Params, window: Window, noise: Noise, means: Metrics
    ) -> tuple[Array, Metrics]:
        """Returns (Q - (R + discount * V'))^2 plus the expectile loss of V on the target Q.

        The networks output (value - baseline) / unit, so the rewards' offset and scale have no
        effect.
        """
        chunk, (rewards_sum, bootstrap_discount) = (
            Chunk.from_window(window),
            self.compute_discounted_rewards(window),
        )
        baseline, unit = _compute_value_units(params["reward_moments"], means)
        steps = jnp.concatenate(
            [_zero_padding(window), jnp.asarray(chunk.steps.next_observations)], axis=1
        )
        later = chunk.steps.mask.sum(1)[:, None] + jnp.arange(self.context)
        next_observations = jnp.take_along_axis(steps, later[..., None], 1).reshape(
            len(steps), 1, -1
        )

        def compute_value(observations: Array, previous: Array | None) -> Any:
            network = self.get_networks()[1]
            return functional.apply_module(
                network,
                params["value"],
                observations,
                *self._get_goals(window),
                *self._encode_previous(previous),
            )[:, 0, 0]

        target = (
            rewards_sum - (1 - bootstrap_discount) * baseline
        ) / unit + bootstrap_discount * compute_value(next_observations, chunk.actions[:, -1])
        previous = window.get_previous_action()
        permitted = (
            self.limits.clip_sequence(chunk.actions, previous) if self.limits else chunk.actions
        )
        q_values, target_q_values = (
            self.compute_q_values(params[group], window, actions[:, None])[..., 0]
            for group, actions in (("critic", chunk.actions), ("target_critic", permitted))
        )
        value, expectile = (
            compute_value(_concatenate_steps(window), previous),
            self.settings.expectile,
        )
        assert expectile is not None
        losses = {
            "critic_loss": jnp.square(q_values - jax.lax.stop_gradient(target)).mean(0),
            "value_loss": bellman.expectile_loss(target_q_values.min(0) - value, expectile),
        }
        terms = broadcast_to_steps(losses | {"value": baseline + unit * value}, window)
        return terms["critic_loss"] + terms["value_loss"], terms

    def update(self, state: TrainState, gradients: Params, rate: float | None = None) -> TrainState:
        """At a steady `rate`, or else at one that decays over the offline updates."""
        decaying = Optimizer(self.settings.learning_rate, decay_updates=self.updates)
        optimizer = decaying if rate is None else Optimizer(rate)
        state = optimizer.step(state, "critic", {name: gradients[name] for name in TRAINED})
        return bellman.polyak_update(state, self.settings.target_rate)


def _zero_padding(window: Window) -> Array:
    return jnp.where(window.mask[..., None], window.observations, 0)


def _concatenate_steps(window: Window) -> Array:
    """Returns [B, 1, K * S * O], with zeros for the steps before the episode began."""
    return _zero_padding(window).reshape(len(window.mask), 1, -1)


def _compute_value_units(tracked: Metrics, batch: Metrics) -> tuple[Array, Array]:
    """Returns the constant value that best fits the data, and the scale of deviations from it.

    The batch has a small weight, so that the first rare reward is not divided by zero.
    """
    mean = {name: tracked[name] + 0.01 * (batch[name] - tracked[name]) for name in _MOMENTS}
    mean = {name: jnp.where(tracked["lost"] > 0, mean[name], batch[name]) for name in _MOMENTS}
    decay = jnp.maximum(mean["lost"], 1e-3)
    baseline = mean["paid"] / decay
    variance = (
        mean["paid_paid"] - 2 * baseline * mean["paid_lost"] + baseline**2 * mean["lost_lost"]
    )
    return baseline, jnp.sqrt(jnp.maximum(variance, 1e-5 * mean["paid_paid"]) / decay) + 1e-12
