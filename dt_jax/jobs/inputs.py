"""Loads and validates a job's inputs, before any directory is created or changed."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dt_jax.algorithms import registry
from dt_jax.algorithms.setup import config_checks, factory, fit_normalizer, goals, limits
from dt_jax.algorithms.setup.task_spec import Task
from dt_jax.checkpoints.run_directory import RunDirectory
from dt_jax.common.agent import Phase
from dt_jax.common.errors import UserError
from dt_jax.common.history_features import HistoryFeatures
from dt_jax.common.normalization import Normalizer
from dt_jax.common.spaces import LONG_IDS_HINT
from dt_jax.config.overrides import override_settings
from dt_jax.config.settings import DataConfig, LimitsConfig, Settings
from dt_jax.data import disk_format, statistics, terminals
from dt_jax.data.episodes import Episodes, compute_fingerprint
from dt_jax.envs import env_spec
from dt_jax.envs.env_spec import MakeEnv
from dt_jax.inference.saved_run import SavedRun, find_run
from dt_jax.jobs import device_plan, task, warm_start
from dt_jax.runtime.devices import use_full_precision
from dt_jax.tools.dynamics import world_model
from dt_jax.tools.ingest import env_compatibility, reward_functions
from dt_jax.tools.ingest.load import read_source
from dt_jax.tools.ingest.reward_functions import Reward
from dt_jax.training import results

LogFunction = Callable[[str], None]
_LEARNED_ENV_STEPS = 150_000  # in a dynamics model, if the config gives no online steps


def complete_settings(
    settings: Settings,
    data: Any,
    reward: Reward | None,
    log_message: LogFunction,
) -> tuple[Settings, Episodes | None]:
    """Returns validated settings that name any data and reward from Python, and that data."""
    if reward is not None:
        name = getattr(reward, "__name__", type(reward).__name__)
        settings = override_settings(settings, {"data.reward": reward_functions.FROM_PYTHON + name})
    method = registry.get_method(settings.method)
    may_stay_offline = method.online == "optional" and not method.needs_simulator
    if may_stay_offline and settings.online.env_steps and not settings.env.id:
        log_message(
            f"With no env.id, {method.title} only pretrains, and learns from the data alone."
        )
        settings = override_settings(settings, {"online.env_steps": 0})
    if settings.env.id == env_spec.LEARNED_ENV_ID and method.online != "none":
        steps = settings.online.env_steps or _LEARNED_ENV_STEPS
        settings = override_settings(settings, {"online.env_steps": steps})
    config_checks.check_settings(settings)
    if data is None:
        return settings, None
    if disk_format.is_converted(data):  # which is named, and so can stay on disk
        return override_settings(settings, {"data.source": os.fspath(data)}), None
    episodes = read_source(data, settings.data, reward)
    return override_settings(
        settings, {"data.source": f"arrays:{compute_fingerprint(episodes)}"}
    ), episodes


@dataclass(frozen=True)
class JobInputs:
    task: Task
    normalizer: Normalizer
    target_return: float | None
    pretrained: SavedRun | None  # the run that `init_from` names


def load_inputs(
    settings: Settings,
    episodes: Episodes | None,
    reward: Reward | None,
    make_env: MakeEnv | None,
    log_message: LogFunction,
    resumed_directory: RunDirectory | None = None,
) -> JobInputs:
    """Loads the task and fits the normalizer. `resumed_directory` holds a checkpoint."""
    method, is_resuming = registry.get_method(settings.method), resumed_directory is not None
    pretrained = reference = None  # `reference` is the run whose column order this one adopts
    if settings.init_from and resumed_directory:
        reference = find_run(resumed_directory)
    elif settings.init_from:
        pretrained = reference = warm_start.open_source(settings)
    if not is_resuming:
        config_checks.check_all_used(settings)
    loaded_task = task.load_task(settings, log_message, episodes, make_env, reward, reference)
    task.check_task_settings(settings, loaded_task)
    # Weights that pick the whole action with one head go on doing so.
    by_column = pretrained is None or pretrained.normalizer.action_space.is_mixed
    data = (
        settings.data
        if pretrained is None
        else warm_start.inherit_action_type(settings, pretrained)
    )
    normalizer = fit_normalizer.fit_normalizer(method, data, loaded_task, by_column=by_column)
    normalizer = normalizer._replace(
        action_space=limits.narrow_action_space(
            settings.limits, normalizer.action_space, loaded_task
        )
    )
    has_default_target = method.takes_target and settings.eval.target_return is None
    is_online = settings.online.env_steps > 0
    if is_online and normalizer.action_space.has_long_ids:
        raise UserError(f"Online training keeps actions in float32, {LONG_IDS_HINT}")
    period = fit_normalizer.derive_reset_period(
        loaded_task, is_online=is_online, has_default_target=has_default_target
    )
    normalizer = normalizer._replace(reset_period=period)
    if pretrained:
        normalizer = warm_start.inherit_normalizer(settings, normalizer, loaded_task, pretrained)
    elif not is_resuming:
        normalizer = normalizer._replace(
            history_features=derive_history_features(settings.data, loaded_task)
        )
    if (
        normalizer.history_features.steps and not method.takes_target
    ):  # a reset would clear the history features
        normalizer = normalizer._replace(reset_period=None)
    normalizer = fit_normalizer.with_bootstrap_values(normalizer, loaded_task)
    if loaded_task.episodes is not None and not is_online:
        normalizer = goals.hide_constant_goal(normalizer, loaded_task.episodes.observations)
    target = settings.eval.target_return
    if not settings.data.achieved_goal:  # which takes the place of a target
        target = fit_normalizer.derive_target(method, target, loaded_task, normalizer)
    longest, horizon = loaded_task.longest_episode, loaded_task.horizon
    _, phases = factory.build_phases(settings, normalizer, longest, horizon)
    device_plan.check_update_fits(settings, phases, normalizer)
    return JobInputs(loaded_task, normalizer, target, pretrained)


def derive_settings(settings: Settings, inputs: JobInputs) -> Settings:
    """Returns `settings` with the values that a run fixes at its first start."""
    pretrained, episodes = inputs.pretrained, inputs.task.episodes
    if pretrained:
        settings = warm_start.inherit_sizes(settings, pretrained)
    derived = registry.get_method(settings.method).derive(
        settings,
        inputs.target_return,
        pretrained.state.params if pretrained else None,
        episodes and episodes.in_memory_sample,
    )
    return override_settings(
        settings, {**derived, "data.memory": inputs.normalizer.history_features.steps}
    )


def log_inputs(
    settings: Settings, inputs: JobInputs, phases: tuple[Phase, ...], log_message: LogFunction
) -> None:
    """Logs what was loaded and derived."""
    loaded_task = inputs.task
    if data := loaded_task.data:
        log_message(
            f"Data: {data['source']}, {data['episodes']:,} episodes, {data['steps']:,} steps."
        )
    if (episodes := loaded_task.episodes) is not None:
        for note in episodes.notes:
            log_message(note)
        if any(
            phase.objective.window.transitions and not phase.collection for phase in phases
        ) and (
            truncation_message := terminals.describe_truncation(
                episodes, is_delayed=settings.data.delay_rewards
            )
        ):
            log_message(truncation_message)
        # A method that goes on to learn online is meant to aim above its data.
        target = None if settings.online.env_steps else settings.eval.target_return
        observed = env_compatibility.drop_zero_columns(settings.env.id, episodes)
        for warning in statistics.list_warnings(observed, target):
            log_message(f"Warning: {warning}")
    log_message(fit_normalizer.describe_task(loaded_task, inputs.normalizer, inputs.target_return))
    if settings.limits != LimitsConfig():
        space = inputs.normalizer.action_space
        log_message(limits.describe_limits(settings.limits, space, loaded_task))
    env_name = settings.env.id or "no simulator"
    env_name += " simulators" * (env_name == env_spec.LEARNED_ENV_ID)
    log_message(
        f"Running with {env_name} on {results.describe_hardware()}, in "
        f"{factory.resolve_precision(settings)}."
    )


def derive_history_features(data: DataConfig, task: Task) -> HistoryFeatures:
    """Returns the features that `data.memory` sets, or else those that the data needs."""
    is_supported = not (task.has_images or data.achieved_goal or data.frame_stack > 1)
    if data.memory and not is_supported:
        raise UserError("data.memory must be 0 with images, goals or a data.frame_stack.")
    steps, episodes = data.memory, task.episodes
    if steps is None and is_supported and episodes is not None and episodes.rewards is not None:
        with use_full_precision():
            steps = world_model.select_policy_history(episodes.in_memory_sample).steps
    return HistoryFeatures(steps or 0)
