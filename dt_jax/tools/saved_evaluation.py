"""Evaluates a saved run's policy, in its own environment or in another."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from dt_jax.algorithms.setup import config_checks
from dt_jax.common.errors import UserError
from dt_jax.config.overrides import override_settings
from dt_jax.config.settings import EnvConfig, Settings
from dt_jax.envs.env_spec import EnvSpec, MakeEnv, create_env_spec, resolve_env_argument
from dt_jax.envs.jax_env import JaxEnvironment
from dt_jax.inference.model import Model, as_run
from dt_jax.inference.saved_run import SavedRun
from dt_jax.rollout.runner import RolloutRunner
from dt_jax.runtime import console
from dt_jax.tools.ingest import env_compatibility
from dt_jax.training import reference_scores
from dt_jax.training.evaluation import Evaluation, Evaluator


def get_evaluation_settings(run: SavedRun, changes: Mapping[str, Any]) -> Settings:
    """With another `env.id`, the run's other `env` keys and its references are reset."""
    settings = run.settings
    if changes.get("env.id", settings.env.id) != settings.env.id:
        defaults = {f"env.{key}": value for key, value in vars(EnvConfig()).items()}
        defaults |= {"eval.random_return": None, "eval.expert_return": None}
        settings = override_settings(settings, defaults)
    settings = override_settings(settings, changes)
    if not settings.env.id:
        raise UserError(
            "This run has no simulator: it was made without env.id. To score it in one, use "
            "eval --env=ID."
        )
    config_checks.check_settings(settings)
    return settings


def create_run_env_spec(run: SavedRun, env: EnvConfig, make_env: MakeEnv | None = None) -> EnvSpec:
    longest = run.checkpoint.record["longest_episode"]
    env_spec = create_env_spec(env, make_env).with_min_horizon(longest)
    if make_env is None and (env.id, env.kwargs) == (run.settings.env.id, run.settings.env.kwargs):
        frames = run.normalizer.observation_space.image_shape
        env_spec = env_compatibility.with_categories(env_spec, run.schema).with_frame_shape(frames)
        return env_compatibility.with_policy_order(env_spec, run.fields, run.schema)
    return env_compatibility.align_to_policy(env_spec, run.normalizer, run.fields, run.schema)


def evaluate_run(
    run: SavedRun,
    changes: Mapping[str, Any],
    targets: Sequence[str],
    make_env: MakeEnv | None = None,
) -> list[Evaluation]:
    """Returns an evaluation for each of `targets`, or for the run's own, under `changes`."""
    settings = get_evaluation_settings(run, changes)
    runner = RolloutRunner(
        create_run_env_spec(run, settings.env, make_env), run.normalizer, console.log_warning
    )
    variants = [
        get_evaluation_settings(run, {**changes, "eval.target_return": target})
        for target in targets
    ]
    policy, evaluations = run.with_settings(settings).policy, []
    for variant in variants or [settings]:
        target = variant.eval.target_return
        evaluator = Evaluator(
            runner,
            settings.eval.episodes or 10,
            settings.seed,
            run.target_return if target is None else target,
            reference_scores.get_references(settings, run.checkpoint.record["data"]),
        )
        evaluations.append(evaluator(policy, run.state.params, run.history.updates))
    return evaluations


def evaluate(
    model: Model | str | os.PathLike[str],
    *,
    env: JaxEnvironment | MakeEnv | str | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    target_return: float | None = None,
) -> Evaluation:
    """Evaluates a policy by rollouts.

    Args:
        model: A model, or a run directory, which is opened as by `load_policy`.
        env: A JAX environment, a Gymnasium id, or a function that returns a new Gymnasium
            environment. The default is the run's `env.id`.
        episodes: The number of episodes. The default is the run's `eval.episodes`.
        seed: Determines the start states and the policy's samples. The default is the run's.
        target_return: The return to condition on. The default is the run's.

    Returns:
        An evaluation, as in `result.json`.

    Raises:
        UserError: If `model` cannot be opened, an argument is invalid, or `env` does not fit.
        RunError: If the environment fails.
    """
    if episodes == 0:
        raise UserError("episodes must be 1 or more, not 0.")
    run, make_env = as_run(model), None
    changes: dict[str, Any] = {
        "eval.episodes": episodes,
        "seed": seed,
        "eval.target_return": target_return,
    }
    if isinstance(env, str):
        changes["env.id"] = env
    elif env is not None:
        env_keys, make_env = resolve_env_argument(env)
        changes |= env_keys
    changes = {key: value for key, value in changes.items() if value is not None}
    return evaluate_run(run, changes, [], make_env)[0]
