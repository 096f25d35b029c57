"""Loads a job's data and environment, and validates them against each other."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from dt_jax.algorithms import registry
from dt_jax.algorithms.setup.task_spec import Task
from dt_jax.common.errors import UserError
from dt_jax.common.schema import Schema
from dt_jax.config.settings import Settings
from dt_jax.data import segments
from dt_jax.data.disk_format import load_into_memory
from dt_jax.data.episodes import Episodes, compute_fingerprint, select_episodes
from dt_jax.envs.env_spec import LEARNED_ENV_ID, MakeEnv, create_env_spec
from dt_jax.inference.saved_run import SavedRun
from dt_jax.jobs.warm_start import align_to_source
from dt_jax.tools.ingest import reward_functions
from dt_jax.tools.ingest.env_compatibility import align_to_env, with_categories, with_policy_order
from dt_jax.tools.ingest.load import clip_outliers_if_named, open_source
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.reward_functions import Reward

_HELD_OUT_FRACTION = 0.1


def load_task(
    settings: Settings,
    log_message: Callable[[str], None],
    episodes: Episodes | None = None,
    make_env: MakeEnv | None = None,
    reward: Reward | None = None,
    reference: SavedRun | None = None,
) -> Task:
    """Reads `data.source`, unless `episodes` are given, in the column order of any `reference`."""
    method, source = registry.get_method(settings.method), settings.data.source
    is_learned_env = settings.env.id == LEARNED_ENV_ID
    env_spec = (
        create_env_spec(settings.env, make_env) if settings.env.id and not is_learned_env else None
    )
    if env_spec and reference:
        env_spec = with_policy_order(env_spec, reference.fields, reference.schema)
    has_text = env_spec is not None and env_spec.schema.has_text and method.offline != "none"
    # The function is checked against the simulator, and the flags make the policy heed its own.
    is_named = bool(settings.data.reward or settings.data.columns.allowed)
    if env_spec is not None and not (has_text or is_named or _needs_data(settings)):
        return Task(with_categories(env_spec, Schema()), None, None, None, env_spec.horizon)
    if not source:
        raise UserError("There is no data to train on. Name some with --config.data.source=FILE.")

    reward = reward_functions.resolve_reward_function(reward, settings.data.reward)
    if episodes is None:
        episodes = open_source(source, settings.data, reward)
    if is_learned_env:
        episodes = load_into_memory(episodes, "env.id=learnt needs all the data in memory")
    if (
        method.offline == "rewarded"
        and episodes.rewards is None
        and not settings.data.achieved_goal
    ):
        raise UserError(
            f"{source} has no rewards, which {method.title} learns from. These need none: "
            f"{registry.format_titles(lambda other: other.offline in ('reward-free', 'optional'))}."
        )
    full_length = segments.select_full_length(episodes)
    data: dict[str, Any] = {
        "source": source,
        "fingerprint": compute_fingerprint(episodes),
        "episodes": len(episodes),
        "steps": episodes.steps,
        "return_mean": None if full_length.returns is None else float(full_length.returns.mean()),
    }
    if reward is not None:
        data["reward_columns"] = reward_functions.list_input_columns(episodes)
        if reference and reference.settings.data.reward == settings.data.reward:
            reward_functions.check_input_order(reference.checkpoint.record["data"], episodes)
    if episodes.reference_returns and episodes.env_id:
        random, expert = episodes.reference_returns
        data["references"] = {"random": random, "expert": expert, "env_id": episodes.env_id}
    if len(full_length) < len(episodes) and (
        method.takes_target or settings.data.top_percent < 100
    ):
        note = (
            f"The {len(episodes) - len(full_length):,} shorter episodes are left out of training, "
            "since their returns cannot be compared with the others'."
        )
        episodes = dataclasses.replace(full_length, notes=(*full_length.notes, note))
    as_read = clip_outliers_if_named(dataclasses.replace(episodes, labelled=None), settings.data)
    unclipped = episodes = align_to_source(as_read, reference) if reference else as_read
    if settings.data.clip_rewards and episodes.rewards is not None:  # for the default target's sake
        episodes = dataclasses.replace(episodes, rewards=episodes.rewards.clip(-1, 1))
    longest = int(episodes.lengths.max())
    if env_spec is not None:
        env_spec = with_categories(env_spec, episodes.schema).with_frame_shape(episodes.image_shape)
        env_spec = env_spec.with_min_horizon(longest)
        episodes = align_to_env(
            env_spec, source, episodes, ReadContext.from_config(settings.data), log_message
        )
        if reward is not None:
            reward_functions.check_env_rewards(env_spec, reward, as_read.in_memory_sample)
        return Task(env_spec, episodes, None, data, max(longest, env_spec.horizon))
    if is_learned_env:
        if episodes.rewards is None or episodes.has_images:
            raise UserError("env.id=learnt needs data with rewards and no images.")
        return Task(None, episodes, None, data, longest, dynamics_data=unclipped)
    if len(episodes) == 1:
        log_message("With no simulator and one episode, there is nothing to test the policy on.")
        return Task(None, episodes, None, data, longest)
    # The split ignores the seed, so that seeds are tested on the same episodes.
    order = np.random.default_rng(0).permutation(len(episodes))
    is_held_out = order < max(_HELD_OUT_FRACTION * len(episodes), 1)
    return Task(
        None,
        select_episodes(episodes, ~is_held_out),
        select_episodes(episodes, is_held_out),
        data,
        longest,
    )


def check_task_settings(settings: Settings, task: Task) -> None:
    """Raises `UserError` for settings that do not suit this data or environment."""
    longest, has_returns = task.longest_episode, task.episodes and task.episodes.rewards is not None
    if task.has_images and not (method := registry.get_method(settings.method)).takes_images:
        others = registry.format_titles(lambda other: other.takes_images)
        raise UserError(f"{method.title} cannot learn from images. These can: {others}.")
    conflicts = {
        "data.frame_differences needs images, and a data.frame_stack of 2 or more.": (
            settings.data.frame_differences
            and not (task.has_images and settings.data.frame_stack > 1)
        ),
        f"online.buffer_steps must hold an episode of {longest} steps.": (
            settings.online.env_steps and settings.online.buffer_steps < longest
        ),
        "data.top_percent ranks episodes by their return, and there are no rewards to go by.": (
            settings.data.top_percent < 100 and not has_returns
        ),
    }
    for message, is_violated in conflicts.items():
        if is_violated:
            raise UserError(message)


def buffer_starts_with_data(settings: Settings) -> bool:
    method = registry.get_method(settings.method)
    return settings.online.env_steps > 0 and method.buffer_starts_with_data(settings)


def _needs_data(settings: Settings) -> bool:
    method = registry.get_method(settings.method)
    if method.offline == "none":
        return False
    if method.offline == "optional" and settings.data.source:  # which may name its task
        return True
    if method.online == "none" or settings.offline.updates != 0 or not settings.init_from:
        return True
    lacks_target = method.takes_target and settings.eval.target_return is None
    return lacks_target or buffer_starts_with_data(settings)
