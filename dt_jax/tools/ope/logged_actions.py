"""What a policy would have done at each logged step."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dt_jax.common.agent import Policy
from dt_jax.common.batch import Window
from dt_jax.common.rng import Noise
from dt_jax.common.types import Params
from dt_jax.data.device_dataset import normalize_steps
from dt_jax.data.episodes import Episodes
from dt_jax.inference.saved_run import SavedRun
from dt_jax.rollout.policy_step import create_empty_context, step_policy

_LANE_STEPS = 256


def compute_cumulative_rewards(run: SavedRun, episodes: Episodes) -> np.ndarray:
    """Returns the reward [N] before each step, as the policy counts it."""
    assert episodes.rewards is not None
    counted = run.normalizer.get_effective_rewards(episodes.rewards.astype(float))
    before = np.cumsum(counted) - counted
    return before - np.repeat(before[episodes.starts], episodes.lengths)


def predict_logged_actions(run: SavedRun, episodes: Episodes) -> np.ndarray:
    """Returns the policy's actions [N, A], each given the logged history."""
    # The observations come with their memory, so the policy need not work it out.
    policy, normalizer = replace(run.policy, recall=None), run.normalizer
    to_go = (
        (run.target_return or 0.0) - compute_cumulative_rewards(run, episodes)
    ) / normalizer.reward_scale
    observations, logged_actions, *_ = normalize_steps(episodes, normalizer)
    allowed = (
        None if episodes.allowed is None else normalizer.action_space.expand_mask(episodes.allowed)
    )
    timesteps = np.arange(episodes.steps) - np.repeat(episodes.starts, episodes.lengths)
    previous = None
    if policy.has_rate_limit:
        previous = normalizer.action_space.normalize(np.roll(episodes.actions, 1, axis=0))
        previous[episodes.starts] = np.nan  # as in a rollout
    # Lanes of the data run in parallel. Each starts early, to fill the policy's context.
    lead, lane_starts = policy.context + policy.stack, np.arange(0, episodes.steps, _LANE_STEPS)
    rows = (np.arange(-lead, _LANE_STEPS)[:, None] + lane_starts).clip(0, episodes.steps - 1)
    steps = observations, to_go, timesteps, logged_actions, allowed, previous
    context = create_empty_context(policy, normalizer, len(lane_starts))
    lanes = jax.tree.map(lambda field: field[rows], steps)
    selected = np.asarray(_run_lanes(policy, run.state.params, context, lanes))[lead:]
    return normalizer.action_space.decode(
        selected.swapaxes(0, 1).reshape(-1, selected.shape[-1])[: episodes.steps]
    )


@functools.partial(jax.jit, static_argnums=0)
def _run_lanes(policy: Policy, params: Params, context: Window, lanes: Any) -> Array:
    params = policy.prepare(params)
    noise = Noise.from_key(jax.random.key(0), jnp.arange(len(context.mask)))

    def act(window: Window, step: Any) -> tuple[Window, Array]:
        observations, returns, timesteps, logged, masks, previous = step
        window = step_policy(
            policy, params, window, observations, returns, timesteps, noise, None, masks, previous
        )
        return window.with_last_action(logged.astype(float)), window.actions[:, -1]

    return jax.lax.scan(act, context, lanes)[1]
