"""Validation without a simulator: a policy's action error on held-out episodes."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dt_jax.common.agent import Policy
from dt_jax.common.batch import Window, WindowSpec
from dt_jax.common.normalization import Normalizer
from dt_jax.common.rng import Noise
from dt_jax.common.types import Params
from dt_jax.data.device_dataset import DeviceDataset, build_device_dataset
from dt_jax.data.episodes import Episodes
from dt_jax.data.sampler import sample_windows
from dt_jax.rollout.policy_step import create_empty_context, step_policy

_WINDOWS, _IMAGE_WINDOWS, _BATCH_SIZE = 2048, 256, 256
NOTE = (
    "Action error measures imitation. It is no estimate of the return that the policy would earn."
)


def compute_action_error(
    policy: Policy, params: Params, normalizer: Normalizer, episodes: Episodes
) -> dict[str, Any]:
    """Returns the RMSE in the user's units and the discrete error rate, with constant baselines."""
    count = _IMAGE_WINDOWS if normalizer.observation_space.has_images else _WINDOWS
    policy = replace(policy, recall=None)  # the dataset already includes the history features

    @jax.jit
    def predict_actions(params: Params, dataset: DeviceDataset, first: int) -> tuple[Array, Array]:
        noise = Noise.from_key(jax.random.key(0), first + jnp.arange(_BATCH_SIZE))
        params = policy.prepare(params)
        # The goal is a hindsight one, since the logged actions led there.
        steps, columns = policy.context + policy.stack - 1, normalizer.goal.achieved
        windows = sample_windows(dataset, WindowSpec(steps, hindsight=columns is not None), noise)

        def replay_step(context: Window, step: Window) -> tuple[Window, Array]:
            inputs = step.observations, step.returns, step.timesteps
            goals = None if step.later_observations is None else step.later_observations[:, columns]
            context = step_policy(policy, params, context, *inputs, noise, goals, step.allowed)
            return context.with_last_action(step.actions), context.actions[:, -1]

        by_step = jax.tree.map(lambda field: field.swapaxes(0, 1), windows)
        _, predicted = jax.lax.scan(
            replay_step, create_empty_context(policy, normalizer, _BATCH_SIZE), by_step
        )
        return predicted[-1], windows.actions[:, -1]

    dataset = jax.device_put(build_device_dataset(episodes, normalizer, "length"))
    batches = (predict_actions(params, dataset, first) for first in range(0, count, _BATCH_SIZE))
    predicted, logged = map(np.concatenate, zip(*batches, strict=True))
    metrics: dict[str, Any] = {"episodes": len(episodes), "note": NOTE}
    is_discrete = normalizer.action_space.is_discrete
    if is_discrete.any():
        counts = np.unique(logged[:, is_discrete], axis=0, return_counts=True)[1]
        metrics = {
            "action_error_rate": float((predicted != logged)[:, is_discrete].any(axis=1).mean()),
            "commonest_action_error_rate": 1 - float(counts.max() / len(logged)),
        } | metrics
    if is_discrete.all():
        return metrics
    predicted, logged = (
        normalizer.action_space.decode(actions)[:, ~is_discrete] for actions in (predicted, logged)
    )
    return {
        "action_rmse": float(np.sqrt(np.square(predicted - logged).mean())),
        "mean_action_rmse": float(np.sqrt(logged.var(axis=0).mean())),
    } | metrics


def describe_action_error(error: dict[str, Any]) -> str:
    templates = {
        "action_rmse": "{action_rmse:.4g} (RMSE; {mean_action_rmse:.4g} for the mean action)",
        "action_error_rate": (
            "{action_error_rate:.1%} ({commonest_action_error_rate:.1%} for the commonest action)"
        ),
    }
    figures = " and ".join(template for key, template in templates.items() if key in error)
    return (
        f"Action error on {error['episodes']} held-out episodes: {figures.format(**error)}. {NOTE}"
    )
