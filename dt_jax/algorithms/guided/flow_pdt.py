"""Offline PDT: reward-free pretraining, with the task specified afterwards.

A flow (Lipman et al., 2023) maps noise to a chunk of the next H actions, so the noise replaces
PDT's latent. Critics then learn a task or any goal from the same data, and select among N chunks as
PDT's return predictor selects among latents. Q-chunking (Li et al., 2025) is similar.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dt_jax.algorithms.base import Method, Problem
from dt_jax.algorithms.guided import chunk_critics
from dt_jax.algorithms.guided.chunk_critics import (
    Chunk,
    ChunkCritics,
    ChunkCriticsConfig,
    broadcast_to_steps,
)
from dt_jax.common.action_limits import ActionLimits
from dt_jax.common.agent import Budget, Collection, Objective, Phase, Policy, TrainState
from dt_jax.common.batch import Window, WindowSpec, create_empty_window
from dt_jax.common.errors import UserError
from dt_jax.common.rng import Noise
from dt_jax.common.spaces import ActionSpace, ObservationSpace
from dt_jax.common.types import Metrics, Params
from dt_jax.config.scales import Changes
from dt_jax.config.settings import TransformerSettings
from dt_jax.config.validation import NonNegative, Positive, Size
from dt_jax.data import statistics
from dt_jax.data.episodes import Episodes
from dt_jax.models import functional
from dt_jax.models.distributions import apply_action_mask, find_nearest_action
from dt_jax.models.flow import ContextEncoder, FlowHead
from dt_jax.models.transformer import TransformerConfig
from dt_jax.optimizers.optimizer import Optimizer

_MIN_TIME_LEFT = 0.2  # which bounds the weight of an almost finished chunk's error
_MAX_CHUNK_LENGTH = 8
_OVERRIDE_THRESHOLD = 1e-3  # an executed action this far from the planned one ends the plan


@dataclass(frozen=True)
class FlowConfig:
    chunk: Size | None = None  # H, the actions that are sampled together; None follows the data
    played: Size | None = None  # how many are executed before replanning; None is all
    layers: Size = 4  # hidden layers of the flow's head
    width: Size = 512  # of each hidden layer
    steps: Size = 10  # of Euler's method, from noise to a chunk
    candidates: Size = 32  # N, the chunks among which the critics choose
    noise: NonNegative = 1.0  # its std at inference; 1 matches the data's variability
    online_learning_rate: NonNegative = 1e-4  # of the flow and the critics, in fine-tuning
    updates_per_step: Positive = 1.0  # for each online step


@dataclass(frozen=True)
class FlowPDTAgent:
    observation_space: ObservationSpace
    action_space: ActionSpace
    transformer: TransformerConfig
    optimizer: Optimizer
    context: int
    chunk: int
    executed_length: int
    settings: FlowConfig
    critics: ChunkCritics | None  # None if neither the data nor an environment defines a task
    has_offline_task: bool
    limits: ActionLimits | None = None

    @property
    def encoder(self) -> ContextEncoder:
        return ContextEncoder(self.transformer, self.observation_space)

    @property
    def head(self) -> FlowHead:
        return FlowHead(self.settings.width, self.settings.layers)

    @property
    def chunk_size(self) -> int:
        return self.chunk * self.action_space.feature_size

    def init(self, key: Array) -> TrainState:
        encoder_key, head_key, critic_key = jax.random.split(key, 3)
        size = self.observation_space.stacked_size
        window = create_empty_window(1, self.context, size, self.action_space.size)
        context, encoder = self.encoder.init_with_output(encoder_key, window, None, playing=True)
        noisy = functional.create_dummy_input(self.chunk_size)
        head = self.head.init(head_key, context, noisy, noisy[..., :1])
        params = {"policy": encoder["params"], "flow": head["params"]}
        optimizers = {name: self.optimizer.init(params) for name in ("model", "online")}
        if self.critics is None:
            return TrainState(params, optimizers)
        chunks = jnp.zeros((1, 1, self.chunk, self.action_space.size))
        critic_outputs = self.critics.init(critic_key, window, chunks)
        return TrainState(params | critic_outputs.params, optimizers | critic_outputs.optimizers)

    def encode_context(
        self, params: Params, window: Window, noise: Noise | None, *, playing: bool
    ) -> Any:
        return functional.apply_module(
            self.encoder, params["policy"], window, noise, playing=playing
        )

    def predict_chunks(self, params: Params, context: Array, noisy: Array, times: Array) -> Any:
        return functional.apply_module(self.head, params["flow"], context, noisy, times)

    def loss(self, params: Params, window: Window, noise: Noise) -> tuple[Array, Metrics]:
        """Flow matching: L = |f(x, t) - chunk|^2 / (1 - t)^2, at x = (1 - t) noise + t chunk.

        The head f predicts the chunk rather than the velocity, so it need not learn to copy the
        noise, and five Euler steps suffice.
        """
        chunks = self.action_space.to_features(Chunk.from_window(window).actions)
        chunks = chunks.reshape(len(chunks), 1, -1)
        times = noise.fold("time").uniform(1, 1)
        noisy = (1 - times) * noise.fold("start").normal(1, self.chunk_size) + times * chunks
        context = self.encode_context(params, window, noise, playing=False)
        predicted = self.predict_chunks(params, context, noisy, times)
        error = (predicted - chunks) / jnp.maximum(1 - times, _MIN_TIME_LEFT)
        terms = broadcast_to_steps({"flow_loss": jnp.square(error).mean((1, 2))}, window)
        return terms["flow_loss"], terms

    def update(self, state: TrainState, gradients: Params) -> TrainState:
        return self.optimizer.step(state, "model", gradients)

    def sample_chunks(self, params: Params, window: Window, starts: Array) -> Array:
        """Integrates the flow from `starts` [B, N, H * F] to chunks [B, N, H, A]."""
        context, steps, x = (
            self.encode_context(params, window, None, playing=True),
            self.settings.steps,
            starts,
        )
        for step in range(steps):
            times = jnp.full((*x.shape[:2], 1), step / steps)
            x += (self.predict_chunks(params, context, x, times) - x) / (steps - step)
        x = x.reshape(*x.shape[:2], self.chunk, -1)
        if window.allowed is not None:  # which is known for the first step only
            first = apply_action_mask(x[:, :, 0], window.allowed[:, -1:])
            x = jnp.concatenate([first[:, :, None], x[:, :, 1:]], axis=2)
        return find_nearest_action(x, self.action_space)

    def select_chunk(self, params: Params, window: Window, starts: Array) -> Array:
        """Returns the sampled chunk [B, H, A] with the highest Q."""
        chunks = self.sample_chunks(params, window, starts)
        if self.limits:
            previous = None if window.previous_actions is None else window.previous_actions[:, -1:]
            chunks = self.limits.clip_sequence(chunks, previous)
        if self.critics is None or chunks.shape[1] == 1:
            return chunks[:, 0]
        best = self.critics.compute_q_values(params["critic"], window, chunks).mean(0).argmax(1)
        return (chunks * (best[:, None] == jnp.arange(chunks.shape[1]))[..., None, None]).sum(1)

    def select_action(
        self, params: Params, window: Window, noise: Noise, candidates: int = 1
    ) -> Window:
        """`window.latents` holds each step's count of remaining actions, and then its plan."""
        assert window.latents is not None
        remaining, plan = window.latents[:, -2, 0], window.latents[:, -2, 1:]
        plan = plan.reshape(len(plan), -1, self.action_space.size)
        is_due = (remaining < 1) | (
            jnp.abs(window.actions[:, -2] - plan[:, 0]).max(-1) > _OVERRIDE_THRESHOLD
        )
        if window.allowed is not None and self.executed_length > 1:
            planned = self.action_space.to_features(plan[:, 1])
            is_due |= jnp.where(window.allowed[:, -1], 0, planned).max(-1) > 0
        starts = self.settings.noise * noise.normal(candidates, self.chunk_size)
        recent = jax.tree.map(
            lambda field: field[:, -self.context :], window._replace(latents=None)
        )

        def replan(recent: Window, starts: Array) -> Array:
            return self.select_chunk(params, recent, starts)[:, : self.executed_length]

        plan = _compute_where_due(is_due, replan, jnp.roll(plan, -1, axis=1), recent, starts)
        remaining = jnp.where(is_due, self.executed_length, remaining) - 1
        latent = jnp.concatenate([remaining[:, None], plan.reshape(len(plan), -1)], axis=1)
        window = window._replace(latents=window.latents.at[:, -1].set(latent))
        return window.with_last_action(plan[:, 0])

    def select_guided_action(self, params: Params, window: Window, noise: Noise) -> Window:
        return self.select_action(params, window, noise, self.settings.candidates)

    def create_policy(self, choose: Callable[[Params, Window, Noise], Window]) -> Policy:
        latent_size = 1 + self.executed_length * self.action_space.size
        stack = self.observation_space.stack
        return Policy(
            choose, max(self.context, 2), latent_size, self.transformer.fold_params, stack
        )

    def online_loss(
        self, params: Params, window: Window, noise: Noise, means: Metrics
    ) -> tuple[Array, Metrics]:
        """The sum of the flow's and the critics' losses, on the collected chunks."""
        assert self.critics
        imitation, terms = self.loss(params, window, noise)
        values, critic_outputs = self.critics.loss(params, window, noise, means)
        return imitation + values, terms | critic_outputs

    def update_online(self, state: TrainState, gradients: Params) -> TrainState:
        assert self.critics
        rate = self.settings.online_learning_rate
        flow_gradients = {name: gradients[name] for name in ("policy", "flow")}
        state = Optimizer(rate, clip_norm=1.0, warmup_updates=100).step(
            state, "online", flow_gradients
        )
        return self.critics.update(state, gradients, rate)

    def phases(self, budget: Budget) -> tuple[Phase, ...]:
        settings, critics, fold = self.settings, self.critics, self.transformer.fold_params
        window = WindowSpec(
            self.context, True, stack=self.observation_space.stack, future_steps=self.chunk
        )
        flow_objective = Objective(window, self.loss, self.update, ("policy", "flow"), fold)
        phases = [
            Phase(
                "pretrain",
                flow_objective,
                self.create_policy(self.select_action),
                budget.offline_updates,
            )
        ]
        if critics is None:
            return tuple(phases)

        guided_policy = self.create_policy(self.select_guided_action)
        critic_objective = Objective(
            critics.window,
            critics.loss,
            critics.update,
            chunk_critics.TRAINED,
            statistics=critics.compute_moments,
            track=critics.track_moments,
        )
        if self.has_offline_task and critics.updates:
            phases[0] = replace(phases[0], is_scored=budget.offline_updates > 0)
            phases.append(
                Phase(
                    "critics",
                    critic_objective,
                    guided_policy,
                    critics.updates,
                    counts_in_decay=False,
                )
            )
        if budget.env_steps and critics.updates and not self.has_offline_task:
            # The flow would otherwise collapse to the chunks that untrained critics favor.
            prior_collection = Collection(
                phases[0].policy, budget.warmup_steps, budget.parallel_episodes
            )
            updates = min(critics.updates, budget.warmup_steps)
            phases.append(
                Phase(
                    "warmup",
                    critic_objective,
                    guided_policy,
                    updates,
                    prior_collection,
                    counts_in_decay=False,
                )
            )
        if budget.env_steps:
            collection = Collection(
                guided_policy,
                budget.env_steps,
                budget.parallel_episodes,
                updates_per_step=settings.updates_per_step,
            )
            joint_objective = replace(
                critic_objective,
                loss=self.online_loss,
                update=self.update_online,
                trains=flow_objective.trains + critic_objective.trains,
                prepare=fold,
            )
            phases.append(
                Phase(
                    "finetune", joint_objective, guided_policy, 0, collection, counts_in_decay=False
                )
            )
        return tuple(phases)


def _compute_where_due(
    is_due: Array, compute: Callable[..., Array], previous: Array, *rows: Any
) -> Array:
    """Returns `previous` [B, P, A], with `compute(*rows)` where `is_due`, skipping other rows."""

    def compute_batch(is_due: Array, previous: Array, rows: Any) -> Array:
        def compute_rows() -> Array:
            return jnp.where(is_due[:, None, None], compute(*rows), previous)

        return jax.lax.cond(is_due.sum() > 0, compute_rows, lambda: previous)

    def compute_each_row(*arguments: Any) -> Array:
        """Episodes that began at different times plan at different steps."""
        single_rows = jax.tree.map(lambda field: field[:, None], arguments)
        return jax.lax.map(lambda row: compute_batch(*row), single_rows)[:, 0]

    if len(is_due) == 1:
        return compute_batch(is_due, previous, rows)
    return jax.lax.platform_dependent(
        is_due, previous, rows, cpu=compute_each_row, default=compute_batch
    )


@dataclass(frozen=True)
class FlowPDTSettings(TransformerSettings):
    flow: FlowConfig = FlowConfig()
    critics: ChunkCriticsConfig = ChunkCriticsConfig()


def _build_agent(settings: FlowPDTSettings, problem: Problem) -> FlowPDTAgent:
    assert problem.transformer is not None
    context = min(settings.model.context, settings.model.play_context)
    chunk = settings.flow.chunk or 1  # until it is derived
    has_task, critics = problem.has_rewards or problem.goal is not None, None
    if has_task or settings.online.env_steps:
        critic_config = replace(settings.critics, expectile=settings.critics.expectile or 0.7)
        spaces = problem.observation_space, problem.action_space
        critics = ChunkCritics(*spaces, critic_config, context, chunk, problem.goal, problem.limits)
    return FlowPDTAgent(
        problem.observation_space,
        problem.action_space,
        problem.transformer,
        problem.optimizer,
        context,
        chunk,
        min(settings.flow.played or chunk, chunk),
        settings.flow,
        critics,
        has_task,
        problem.limits,
    )


def _check_settings(settings: FlowPDTSettings) -> None:
    if settings.flow.chunk and (settings.flow.played or 0) > settings.flow.chunk:
        raise UserError(
            f"flow.played ({settings.flow.played}) cannot be more than flow.chunk "
            f"({settings.flow.chunk})."
        )


def _derive_settings(
    settings: FlowPDTSettings,
    target: float | None,
    params: Params | None,
    episodes: Episodes | None,
) -> Changes:
    changes: Changes = {}
    if settings.flow.chunk is None:
        changes["flow.chunk"] = (
            statistics.estimate_chunk_length(episodes, _MAX_CHUNK_LENGTH) if episodes else 1
        )
    if settings.critics.expectile is None:  # as IQL's paper has them for mazes and for walking
        # With a reward at every step, the higher one would add up the critics' own errors.
        is_sparse = settings.data.achieved_goal or (
            episodes and statistics.has_sparse_rewards(episodes)
        )
        changes["critics.expectile"] = 0.9 if is_sparse else 0.7
    if params is not None and "flow" in params and settings.offline.updates is None:
        changes["offline.updates"] = 0  # a pretrained flow needs no more, unless it is asked for
    return changes


METHOD = Method(
    name="flow_pdt",
    title="Flow PDT",
    settings=FlowPDTSettings,
    build=_build_agent,
    offline="optional",
    online="optional",
    check=_check_settings,
    takes_images=True,
    takes_allowed=True,
    takes_mixed=True,
    takes_goal=True,
    reward_scale="none",
    buffer_starts_with_data=lambda settings: True,
    derive=_derive_settings,
    architecture_keys=(
        "model.context",
        "model.play_context",
        "model.layers",
        "flow.chunk",
        "flow.layers",
        "flow.width",
    ),
    task_groups=lambda settings: chunk_critics.GROUPS if settings.critics.updates else (),
)
