"""One step of a policy, which `act`, `make_policy`, the rollouts and the export all share.

`preprocess_step` converts from the user's units. It takes NumPy or JAX arrays, so that the host and
the export can do that in float64. `step_policy` then runs the network in float32.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dt_jax.common.agent import Policy
from dt_jax.common.batch import Window, create_empty_window, shift_stack
from dt_jax.common.normalization import Normalizer
from dt_jax.common.rng import Noise
from dt_jax.common.types import ArrayLike, Params
from dt_jax.runtime.devices import jit_deterministically, use_full_precision


class EpisodeCounters(NamedTuple):
    """The progress of N episodes. Each field is [N], or a scalar that they share."""

    timesteps: ArrayLike  # of the next action, since the last reset
    reset_counts: ArrayLike  # the automatic resets so far, which select the random keys
    returns_to_go: ArrayLike  # in the user's units
    targets: ArrayLike  # the return-to-go after a reset


class StepInputs(NamedTuple):
    """The normalized inputs of one step."""

    observations: ArrayLike  # [N, O]
    returns: ArrayLike  # [N]
    goals: ArrayLike = None  # [N, G], in place of the desired goals
    allowed: ArrayLike = None  # [N, F], the action mask
    previous_actions: ArrayLike = None  # [N, A], for a rate limit


def preprocess_step(
    normalizer: Normalizer,
    counters: EpisodeCounters,
    observations: ArrayLike,
    rewards: ArrayLike,
    goals: ArrayLike = None,
    action_masks: ArrayLike = None,
    previous_actions: ArrayLike = None,
) -> tuple[EpisodeCounters, StepInputs]:
    """Subtracts the previous rewards, applies any automatic reset, and normalizes the inputs.

    Args:
        normalizer: The run's normalizer.
        counters: The episodes so far.
        observations: Raw observations [N, O].
        rewards: The previous step's raw rewards [N], which a first step ignores.
        goals: Raw goals [N, G], in place of the desired ones.
        action_masks: The allowed discrete actions [N, C].
        previous_actions: The raw executed actions [N, A], or NaN where there are none. They outlast
            an automatic reset, since the actuator does.

    Returns:
        The counters at this step, and the inputs of `step_policy`.
    """
    xp, (timesteps, reset_counts, returns_to_go, targets) = rewards.__array_namespace__(), counters
    rewards = xp.where(timesteps > 0, normalizer.get_effective_rewards(rewards), 0)
    returns_to_go = returns_to_go - rewards
    if normalizer.reset_period is not None:
        is_due = timesteps >= normalizer.reset_period
        timesteps = xp.where(is_due, 0, timesteps)
        reset_counts = xp.where(is_due, reset_counts + 1, reset_counts)
        returns_to_go = xp.where(is_due, targets, returns_to_go)
    if goals is not None:
        observations, goals = normalizer.apply_goals(goals, observations)
    space = normalizer.action_space
    inputs = StepInputs(
        normalizer.normalize_observations(observations),
        returns_to_go / normalizer.reward_scale,
        goals,
        space.expand_mask(action_masks) if action_masks is not None and space.mask_size else None,
        None if previous_actions is None else space.normalize(previous_actions),
    )
    return EpisodeCounters(timesteps, reset_counts, returns_to_go, targets), inputs


def step_policy(
    policy: Policy,
    params: Params,
    window: Window,
    observations: Array,
    returns: Array,
    timesteps: Array,
    noise: Noise,
    goals: Array | None = None,
    allowed: Array | None = None,
    previous_actions: Array | None = None,
) -> Window:
    """Appends a step ([B, O], [B], [B]) to `window` and selects its action. Timestep 0 clears it.

    `goals` [B, G] replace the desired goals, `allowed` [B, F] masks the discrete actions, and any
    rate limit applies from `previous_actions` [B, A].
    """
    if policy.recall:
        history = jnp.where(timesteps[:, None] > 0, policy.recall(window), 0)
        observations = jnp.concatenate([observations, history], axis=1)
    previous_stack = jnp.where(timesteps[:, None] > 0, window.observations[:, -1], 0)
    observations = shift_stack(previous_stack, observations.astype(previous_stack.dtype))
    newest = jax.tree.map(lambda field: jnp.zeros_like(field[:, 0]), window)._replace(
        observations=observations, returns=returns, timesteps=timesteps, mask=timesteps >= 0
    )

    def shift_field(past: Array, new: Array) -> Array:
        continuing = (timesteps > 0).reshape(-1, *[1] * (past.ndim - 1))
        shifted = jnp.where(continuing, past[:, 1:], jnp.zeros((), past.dtype))
        return jnp.concatenate([shifted, new[:, None]], axis=1)

    window = jax.tree.map(shift_field, window, newest)
    transient = {
        "goals": None if goals is None else goals.astype(jnp.float32),
        "allowed": allowed,
        "previous_actions": previous_actions,
    }
    repeated = jax.tree.map(
        lambda field: jnp.broadcast_to(field[:, None], (*window.mask.shape, field.shape[-1])),
        transient,
    )
    with use_full_precision():
        window = policy.choose(params, window._replace(**repeated), noise.fold(timesteps))
    if policy.limits:
        window = window.with_last_action(
            policy.limits.clip(window.actions[:, -1], previous_actions)
        )
    return window._replace(goals=None, allowed=None, previous_actions=None)


_create_empty_window = jax.jit(create_empty_window, static_argnums=range(5))


def create_empty_context(policy: Policy, normalizer: Normalizer, batch_size: int) -> Window:
    sizes = normalizer.input_size * policy.stack, normalizer.action_space.size, policy.latent_size
    return _create_empty_window(batch_size, policy.context, *sizes)


@functools.lru_cache(maxsize=32)
def compile_prepare(policy: Policy) -> Any:
    return dict if policy.prepare is dict else jit_deterministically(policy.prepare)
