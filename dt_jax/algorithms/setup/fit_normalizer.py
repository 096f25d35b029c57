"""Derives a run's normalization, action space, reward scale and target return from its task."""

from typing import Any

import numpy as np

from dt_jax.algorithms import registry
from dt_jax.algorithms.base import Method
from dt_jax.algorithms.setup.action_space import derive_action_space, derive_schema
from dt_jax.algorithms.setup.goals import resolve_goal_columns
from dt_jax.algorithms.setup.task_spec import Task
from dt_jax.common import flatten
from dt_jax.common.errors import UserError
from dt_jax.common.formatting import format_number
from dt_jax.common.images import describe_image
from dt_jax.common.normalization import DataSupport, Normalizer
from dt_jax.config.settings import DataConfig
from dt_jax.data import bootstrap_values, discrete_actions, memmap, ood_clusters, statistics
from dt_jax.envs.env_spec import EnvSpec


def fit_normalizer(
    method: Method[Any], data: DataConfig, task: Task, *, by_column: bool = True
) -> Normalizer:
    """Normalization from the data, and action bounds from the simulator where it has any."""
    episodes, space = task.episodes, task.observation_space
    mean, std, observation_range = np.zeros(space.size), np.ones(space.size), None
    if episodes is not None and method.normalizes_observations:
        mean, std = statistics.compute_observation_moments(episodes)
    if episodes is not None and not space.has_images:
        observation_range = memmap.compute_column_ranges(
            [dataset.observations for dataset in task.datasets]
        )
    rewards_are_optional = method.offline == "optional" or data.achieved_goal
    lacks_rewards = rewards_are_optional and (episodes is None or episodes.rewards is None)
    is_masked = episodes is not None and episodes.allowed is not None
    centers, shapes = (
        ood_clusters.fit_clusters(episodes.in_memory_sample)
        if episodes and observation_range is not None
        else (None, None)
    )
    normalizer = Normalizer(
        space,
        derive_action_space(method, data.actions, task, by_column=by_column and method.takes_mixed),
        mean,
        std,
        np.float64(_derive_reward_scale(method, data, task)),
        reward_limit=np.float64(1) if data.clip_rewards else None,
        reward_delay=np.True_ if data.delay_rewards else None,
        lacks_rewards=np.True_ if lacks_rewards else None,
        masked=np.True_ if is_masked else None,
        discrete_columns=task.discrete_columns,
        support=DataSupport(observation_range, centers, shapes),
        goal=resolve_goal_columns(data, task.fields, len(mean)),
    )
    if episodes and episodes.allowed is not None:
        _check_mask_size(method, episodes.allowed.shape[1], normalizer)
    return normalizer


def _check_mask_size(method: Method[Any], count: int, normalizer: Normalizer) -> None:
    check_supports_masks(method)
    if count != normalizer.action_space.mask_size:
        raise UserError(
            f"data.columns.allowed has {count} entries per step, and the policy has "
            f"{normalizer.action_space.mask_size} discrete actions."
        )


def check_supports_masks(method: Method[Any]) -> None:
    if not method.takes_allowed:
        others = registry.format_titles(lambda other: other.takes_allowed)
        raise UserError(f"{method.title} cannot keep to allowed actions. These can: {others}.")


def with_bootstrap_values(normalizer: Normalizer, task: Task) -> Normalizer:
    """Adds the value function for the cuts, if the data is segments with rewards."""
    if (episodes := task.episodes) is None:
        return normalizer
    needs_values = episodes.are_segments and episodes.rewards is not None and not task.has_images
    return normalizer._replace(
        bootstrap_weights=bootstrap_values.fit_value_weights(episodes.in_memory_sample, normalizer)
        if needs_values
        else None
    )


def derive_reset_period(
    task: Task, *, is_online: bool, has_default_target: bool
) -> np.integer | None:
    """Returns the steps after which a policy resets itself within an episode, or None.

    That is the length of its latest training episodes, if they were segments of streams, or if its
    target comes from episodes that were truncated before the environment's horizon.
    """
    if (episodes := task.episodes) is None:
        return None
    longest = episodes.lengths.max()
    if episodes.are_segments:
        return np.int32(task.horizon if is_online else longest)
    were_truncated = np.mean((episodes.lengths == longest) & ~episodes.terminated) > 0.5
    is_shorter_than_horizon = (
        were_truncated and longest < task.horizon and has_default_target and not is_online
    )
    return np.int32(longest) if is_shorter_than_horizon else None


def create_env_normalizer(env_spec: EnvSpec) -> Normalizer:
    """Returns a normalizer from the environment alone, for an untrained policy."""
    return fit_normalizer(
        registry.get_method(registry.DEFAULT), DataConfig(), Task(env_spec, None, None, None, 1)
    )


def _derive_reward_scale(method: Method[Any], data: DataConfig, task: Task) -> float:
    if data.reward_scale is not None:
        return data.reward_scale
    if method.reward_scale == "none":
        return 1.0
    if task.episodes is not None and task.episodes.rewards is not None:
        if method.reward_scale == "values":
            return statistics.compute_value_scale(task.episodes, task.longest_episode)
        return statistics.compute_reward_scale(task.episodes)
    # With no returns to go by, the horizon turns one into a reward a step.
    return task.longest_episode


def derive_target(
    method: Method[Any], configured: float | None, task: Task, normalizer: Normalizer
) -> float | None:
    """Returns the `configured` target return, or else the data's best within the horizon."""
    if not method.takes_target or configured is not None:
        return configured
    if (episodes := task.episodes) is None or episodes.returns is None or episodes.rewards is None:
        raise UserError("The data has no returns to aim for. Set eval.target_return.")
    if episodes.lengths.max() <= task.horizon or episodes.are_segments:
        return statistics.find_best_return(
            np.asarray(bootstrap_values.compute_bootstrapped_returns(episodes, normalizer))
        )
    to_go, is_longer = (
        memmap.compute_returns_to_go(episodes.rewards, episodes.lengths),
        episodes.lengths > task.horizon,
    )
    later = to_go[episodes.starts + task.horizon * is_longer] * is_longer
    return statistics.find_best_return(episodes.returns - later)


def describe_task(task: Task, normalizer: Normalizer, target: float | None) -> str:
    suffix = f" ({flatten.describe_fields(task.fields)})" if task.fields else ""
    actions = discrete_actions.describe_action_space(
        normalizer.action_space, derive_schema(task, normalizer.action_space)
    )
    space = normalizer.observation_space
    observations = describe_image(space.image_shape) if space.image_shape else f"size {space.size}"
    if steps := normalizer.history_features.steps:
        suffix += f", with a memory of {steps} step{'s' * (steps > 1)}"
    target_text = "" if target is None else f", target return {format_number(target, 5)}"
    if target is not None and normalizer.bootstrap_weights is not None:
        target_text = (
            f", target {format_number(target, 5)} (a segment's return plus its last state's value)"
        )
    return (
        f"Observations: {observations}{suffix}. Actions: {actions}.\nHorizon {task.horizon}, "
        f"reward scale {format_number(normalizer.reward_scale, 5)}{target_text}."
    )
