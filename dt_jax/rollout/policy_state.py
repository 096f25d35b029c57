"""A batch of policies as a pure state transition, in the user's units."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dt_jax.common.agent import Policy
from dt_jax.common.batch import Window
from dt_jax.common.normalization import Normalizer
from dt_jax.common.rng import Noise
from dt_jax.common.types import Params
from dt_jax.rollout.policy_step import (
    EpisodeCounters,
    create_empty_context,
    preprocess_step,
    step_policy,
)


class PolicyState(NamedTuple):
    """N episodes that started together."""

    window: Window
    keys: Array  # [N, 2] uint32
    counters: EpisodeCounters
    previous_actions: Array | None  # [N, A] in the user's units, under a rate limit


def create_policy_state(
    policy: Policy, normalizer: Normalizer, keys: Array, target_return: Array | float
) -> PolicyState:
    """Starts an episode for each of `keys` [N, 2]."""
    window = create_empty_context(policy, normalizer, len(keys))
    targets = jnp.full(len(keys), target_return, jnp.float32)
    counters = EpisodeCounters(jnp.int32(0), jnp.int32(0), targets, targets)
    previous = jnp.full_like(window.actions[:, -1], jnp.nan) if policy.has_rate_limit else None
    return PolicyState(window, keys, counters, previous)


def replace_actions(normalizer: Normalizer, state: PolicyState, executed: Array) -> PolicyState:
    """Returns `state` as if the previous step's raw actions had been `executed` [N, A]."""
    window = state.window.with_last_action(
        normalizer.action_space.encode_nearest(executed).astype(jnp.float32)
    )
    previous = None if state.previous_actions is None else executed
    return state._replace(window=window, previous_actions=previous)


def select_actions(
    policy: Policy,
    params: Params,
    normalizer: Normalizer,
    state: PolicyState,
    observations: Array,
    rewards: Array,
    goals: Array | None = None,
    action_masks: Array | None = None,
) -> tuple[PolicyState, Array]:
    """Advances every episode by one step, and returns the new state and raw actions [N, A].

    `params` are the result of `policy.prepare`. The other arguments are those of `preprocess_step`.
    """
    counters, step = preprocess_step(
        normalizer,
        state.counters,
        observations,
        rewards,
        goals,
        action_masks,
        state.previous_actions,
    )
    window = step_policy(
        policy,
        params,
        state.window,
        step.observations,
        step.returns,
        jnp.full(len(observations), counters.timesteps),
        Noise(state.keys).advance_episodes(counters.reset_counts),
        step.goals,
        step.allowed,
        step.previous_actions,
    )
    actions = normalizer.action_space.decode(window.actions[:, -1])
    previous = actions.astype(jnp.float32) if policy.has_rate_limit else None
    counters = counters._replace(timesteps=counters.timesteps + 1)
    return PolicyState(window, state.keys, counters, previous), actions
