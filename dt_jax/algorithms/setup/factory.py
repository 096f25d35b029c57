"""From settings to an agent and its phases."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp

from dt_jax.algorithms import registry
from dt_jax.algorithms.base import Problem
from dt_jax.algorithms.setup import budgets
from dt_jax.algorithms.setup.goals import create_goal_spec
from dt_jax.algorithms.setup.limits import create_action_limits
from dt_jax.algorithms.wrappers import hindsight_goals, one_hot
from dt_jax.algorithms.wrappers.history import HistoryAgent, HistoryUpdate
from dt_jax.algorithms.wrappers.limits import LimitedAgent
from dt_jax.common.agent import Agent, Budget, Phase
from dt_jax.common.errors import UserError
from dt_jax.common.normalization import Normalizer
from dt_jax.config.overrides import omit_keys, override_settings
from dt_jax.config.settings import OfflineConfig, OnlineConfig, Settings
from dt_jax.models.transformer import TransformerConfig
from dt_jax.optimizers.optimizer import Optimizer
from dt_jax.runtime import devices
from dt_jax.training import schedule

_RUN_KEYS = ("batch_size", "decay_follows_budget", "average_rate")  # which no agent needs to know
_MAX_TOKENS_PER_STEP = 3


def resolve_precision(settings: Settings) -> str:
    if settings.transformer is None:  # too small to gain, and values need float32's digits
        return "float32"
    if settings.compute.precision == "auto":
        return "bfloat16" if devices.has_accelerator() else "float32"
    return settings.compute.precision


def build_transformer_spec(settings: Settings) -> TransformerConfig | None:
    """Returns the method's transformer, if it has one, with its precision and kernels resolved."""
    if (model := settings.transformer) is None:
        return None
    dtype, kernels = jnp.dtype(resolve_precision(settings)), settings.compute.kernels
    spec = TransformerConfig(model.layers, model.heads, model.width, model.dropout, dtype)
    is_fused = spec.supports_fused_kernels(model.context, _MAX_TOKENS_PER_STEP) and (
        kernels == "fused" or (kernels == "auto" and devices.is_hopper_gpu())
    )
    return dataclasses.replace(spec, fused_kernels=is_fused)


def build_agent(settings: Settings, normalizer: Normalizer, longest_episode: int) -> Agent:
    observation_space = dataclasses.replace(
        normalizer.observation_space,
        size=normalizer.input_size,
        stack=settings.data.frame_stack,
        differences=settings.data.frame_differences,
    )
    problem = Problem(
        observation_space,
        normalizer.action_space.as_normalized(),
        longest_episode,
        Optimizer(**omit_keys(settings.optimizer, *_RUN_KEYS)),
        build_transformer_spec(settings),
        create_goal_spec(normalizer, settings.data.goal_radius),
        has_rewards=normalizer.lacks_rewards is None,
        limits=create_action_limits(settings.limits, normalizer.action_space),
    )
    method = registry.get_method(settings.method)
    build: Callable[[Problem], Agent] = functools.partial(method.build, settings)
    if normalizer.discrete_columns is not None:
        build = functools.partial(one_hot.wrap_with_one_hot, build, normalizer)
    needs_no_wrapper = method.takes_goal or problem.goal is None
    agent = build(problem) if needs_no_wrapper else hindsight_goals.wrap_with_goals(build, problem)
    if normalizer.history_features.steps:
        recall = HistoryUpdate(
            normalizer.history_features, normalizer.observation_space.size, problem.action_space
        )
        agent = HistoryAgent(agent, recall)
    if problem.limits:
        agent = LimitedAgent(agent, problem.limits)
    try:
        hash(agent)  # compiled programs are kept by it
    except TypeError as error:
        raise UserError(
            f"The agent of {settings.method} must be a frozen dataclass with no arrays or lists."
        ) from error
    return agent


def build_phases(
    settings: Settings, normalizer: Normalizer, longest_episode: int, horizon: int
) -> tuple[Agent, tuple[Phase, ...]]:
    """Returns the agent, and its phases under the run's budgets. An unset budget is the minimum."""
    settings = budgets.resolve_budgets(settings, None)
    agent = build_agent(settings, normalizer, longest_episode)
    *earlier, last = agent.phases(create_budget(settings.offline, settings.online, horizon))
    if last.collection and settings.online.episodes:
        collection = dataclasses.replace(last.collection, max_episodes=settings.online.episodes)
        last = dataclasses.replace(last, collection=collection)
    phases = (*earlier, last)
    if len({phase.name for phase in phases}) < len(phases):
        raise UserError(f"The phases of {settings.method} must each have their own name.")
    if settings.optimizer.average_rate and any(map(_replaces_params, phases)):
        raise UserError(
            f"{settings.method} selects which parameters to deploy, so optimizer.average_rate "
            f"must be 0, not {settings.optimizer.average_rate}."
        )
    if not settings.optimizer.decay_follows_budget:
        return agent, phases

    if (updates := schedule.count_planned_updates(phases)) is None:
        raise UserError(
            "optimizer.decay_follows_budget needs online.episodes here: the updates are made per "
            "episode, so their number does not follow from online.env_steps."
        )
    fixed = {"optimizer.decay_updates": updates, "optimizer.decay_follows_budget": False}
    return build_phases(override_settings(settings, fixed), normalizer, longest_episode, horizon)


def _replaces_params(phase: Phase) -> bool:
    return bool(phase.begin or (phase.collection and phase.collection.candidate_evaluation))


def create_budget(offline: OfflineConfig, online: OnlineConfig, horizon: int) -> Budget:
    assert offline.updates is not None, "resolve_budgets sets it"
    # A short budget still leaves something to learn from after the warm-up.
    warmup_steps = min(online.warmup_steps, online.env_steps // 2)
    warmup_episodes = min(max(math.ceil(warmup_steps / horizon), 1), 10)
    return Budget(
        offline.updates, online.env_steps, warmup_steps, warmup_episodes, online.parallel_episodes
    )
