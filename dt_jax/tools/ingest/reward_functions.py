"""Relabels logged steps with a reward function that the user supplies."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.common.formatting import format_names, format_number, quote_path
from dt_jax.data.episodes import MAX_MAGNITUDE, Episodes, split_into_chunks
from dt_jax.data.terminals import drop_last_steps, get_next_observations
from dt_jax.envs.env_spec import EnvSpec
from dt_jax.runtime.cache import get_cache_directory
from dt_jax.runtime.plugin_loader import (
    load_function,
    parse_function_reference,
    translate_user_code_errors,
)
from dt_jax.tools.ingest.env_compatibility import get_action_order, get_column_order

# From observations [N, O], actions [N, A] and next observations [N, O] to rewards [N].
Reward = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]
FROM_PYTHON = "reward="  # stands in `data.reward` before the name of a function that was passed
_PROBE_STEPS = 300
_TITLE = "The reward function"


def resolve_reward_function(reward: Any, reference: str) -> Reward | None:
    """Returns `reward` if it is given, and otherwise the function that `reference` names."""
    if reward is not None and not callable(reward):
        raise UserError(
            "reward must be a function of observations, actions and next_observations, not "
            f"{reward!r}."
        )
    if reward is not None or not reference:
        return reward
    path, function = get_reward_file(reference), load_function(reference, "data.reward")
    with contextlib.suppress(UserError, OSError):  # then it must be named each time
        _get_trust_marker(path).touch()
    return function


def check_is_trusted(reference: str) -> None:
    """Raises an error unless this user has named the reward file, since a run may be untrusted."""
    if reference and not _get_trust_marker(get_reward_file(reference)).exists():
        raise UserError(
            f"The run's rewards come from {reference}, which has changed or has not been run "
            f"here. To run it, add --config.data.reward={quote_path(reference)}."
        )


def _get_trust_marker(path: Path) -> Path:
    digest = hashlib.sha256(bytes(path.resolve()) + path.read_bytes()).hexdigest()
    return get_cache_directory("rewards") / digest


def get_reward_file(reference: str) -> Path:
    if reference.startswith(FROM_PYTHON):
        raise UserError(
            f"The run's rewards came from a Python function ({reference}). Pass it again as "
            "reward= to train, or to load_dataset for the data of an estimate, or name it with "
            "--config.data.reward=FILE.py:NAME."
        )
    return parse_function_reference(reference, "data.reward")[0]


def list_input_columns(episodes: Episodes) -> list[str]:
    """Returns the names of the columns that a reward function receives, in their order."""
    return [name for name, _ in (*episodes.fields, *episodes.schema.action_fields)]


def check_input_order(recorded_data: dict[str, Any] | None, episodes: Episodes) -> None:
    """A function indexes its columns by position, so a run's order must hold for other data."""
    expected, actual = (recorded_data or {}).get("reward_columns", []), list_input_columns(episodes)
    if expected != actual and sorted(expected) == sorted(actual):
        raise UserError(
            f"The run's reward function received the columns {format_names(expected)}, and this "
            f"data has them in the order {format_names(actual)}. List them in the first order in "
            "data.columns.observations and data.columns.actions."
        )


def relabel_rewards(episodes: Episodes, reward: Reward) -> Episodes:
    """Replaces the rewards. Drops a last step if `reward` needs an unrecorded next observation."""
    observations, actions = episodes.observations, episodes.actions
    next_observations, is_known = get_next_observations(episodes)
    shape = episodes.image_shape
    rewards = apply_step_function(reward, _TITLE, observations, actions, next_observations, shape)
    columns = episodes.schema.list_observation_labels(episodes.fields, observations.shape[1])
    order = f" Its observations were {format_names(columns)}, in that order." * bool(
        episodes.fields
    )
    notes = (*episodes.notes, f"The reward function gave every step its reward.{order}")
    is_dropped = np.zeros(episodes.steps, bool)
    if not is_known.all():
        shuffled = np.random.default_rng(0).permutation(next_observations)
        if not np.array_equal(
            rewards,
            apply_step_function(reward, _TITLE, observations, actions, shuffled, shape),
            equal_nan=True,
        ):
            is_dropped = ~is_known
        if episodes.terminated.any() and not shape and len(np.unique(rewards[is_known])) == 1:
            extrapolated = shuffled + 2 * (shuffled - shuffled.mean(axis=0))
            if (
                apply_step_function(reward, _TITLE, observations, actions, extrapolated, shape)
                != rewards
            ).any():
                raise UserError(
                    "The reward function returns one value for every recorded step, so the task "
                    "must lie in how episodes end. Add to the data the observation after each "
                    "last step."
                )
    if (is_invalid := ~(np.abs(rewards) < MAX_MAGNITUDE) & ~is_dropped).any():
        episode = np.searchsorted(episodes.starts, row := is_invalid.argmax(), side="right") - 1
        raise UserError(
            f"The reward function gave {rewards[row]:g} at episode {episode}, step "
            f"{row - episodes.starts[episode]}."
        )
    rewards = np.where(is_dropped, 0, rewards).astype(np.float32)
    episodes = replace(episodes, rewards=rewards, labelled=None, notes=notes)
    if not is_dropped.any():
        return episodes
    if is_dropped.all():
        raise UserError("The reward function reads next observations, and the data has none.")
    note = (
        f"The reward function reads next observations, and {is_dropped.sum():,} last steps have "
        "none. We leave out those steps."
    )
    remaining = drop_last_steps(episodes, is_dropped[episodes.last_indices])
    return replace(remaining, notes=(*notes, note))


def apply_step_function(
    function: Reward,
    title: str,
    observations: np.ndarray,
    actions: np.ndarray,
    next_observations: np.ndarray,
    shape: tuple[int, ...] = (),
) -> np.ndarray:
    """Returns one value per step [N]. `function` receives copies, with images reshaped
    to `shape`.
    """
    rewards = np.empty(len(observations))
    for rows in split_into_chunks(*observations.shape):
        current, following = (np.array(array[rows]) for array in (observations, next_observations))
        if shape:
            current, following = current.reshape(-1, *shape), following.reshape(-1, *shape)
        with translate_user_code_errors(title):
            values = np.asarray(function(current, np.array(actions[rows]), following), float)
        if values.shape not in ((len(current),), (len(current), 1)):
            raise UserError(
                f"{title} was given {len(current):,} steps, and gave an array of shape "
                f"{values.shape}. It takes a row for each step, and gives one number for each."
            )
        rewards[rows] = values.ravel()
    return rewards


def check_env_rewards(env_spec: EnvSpec, reward: Reward, episodes: Episodes) -> None:
    """Checks that the environment's rewards, which scores and fine-tuning use, are the
    function's.
    """
    columns = np.argsort(get_column_order(env_spec, "The data", episodes.fields))
    order = get_action_order(env_spec, "The data", episodes.schema)
    actions = np.random.default_rng(0).choice(episodes.actions, _PROBE_STEPS)
    space = env_spec.action_space
    actions[:, order] = actions[:, order].clip(space.low, space.high)
    observations, next_observations, env_rewards, observation = [], [], [], None
    with contextlib.closing(env_spec.create_host_env("gymnasium", 1, 1)) as env:
        for seed, action in enumerate(actions[:, order]):
            observations.append(
                np.array(env.reset(0, seed) if observation is None else observation)
            )
            outcome = env.step(np.zeros(1, int), action[None])
            next_observations.append(np.array(outcome.observations[0]))
            env_rewards.append(outcome.rewards[0])
            observation = (
                None if (outcome.terminated | outcome.truncated)[0] else next_observations[-1]
            )
    current, following = (
        np.array(array)[:, columns] for array in (observations, next_observations)
    )
    expected = apply_step_function(
        reward, _TITLE, current, actions, following, episodes.image_shape
    )
    if not (
        is_same := np.isclose(
            expected, env_rewards, rtol=1e-3, atol=1e-3 * np.abs(env_rewards).max()
        )
    ).all():
        step = is_same.argmin()
        raise UserError(
            f"{env_spec.env_id} has another task than the reward function: it returns "
            f"{format_number(env_rewards[step])} for a step where the function returns "
            f"{format_number(expected[step])}. Use an environment that returns what the function "
            "does, or none with --config.env.id=''."
        )
