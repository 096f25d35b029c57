"""Collects episodes into a Minari dataset."""

import contextlib
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from dt_jax.algorithms.setup import fit_normalizer
from dt_jax.common.agent import Policy
from dt_jax.common.batch import Window
from dt_jax.common.errors import TooLargeError, UserError
from dt_jax.common.rng import Noise
from dt_jax.common.spaces import LONG_IDS_HINT, ActionSpace
from dt_jax.common.types import Params
from dt_jax.config.settings import Settings
from dt_jax.data import memory_limit
from dt_jax.data.episodes import Episodes, concatenate_episodes
from dt_jax.envs.env_spec import create_env_spec
from dt_jax.inference.saved_run import SavedRun
from dt_jax.rollout.actor import EpisodeSeeds
from dt_jax.rollout.runner import RolloutRunner
from dt_jax.runtime import console
from dt_jax.tools.ingest.alignment import align_to_schema
from dt_jax.tools.ingest.readers import minari_datasets
from dt_jax.tools.saved_evaluation import create_run_env_spec

_ROUND = 100  # episodes between two progress reports


def collect_minari_dataset(
    dataset_id: str, settings: Settings, run: SavedRun | None
) -> tuple[Episodes, Path]:
    """Collects `settings.eval.episodes` episodes with `run`'s policy, or with uniform actions."""
    minari_datasets.get_new_dataset_directory(dataset_id)
    env_spec = (
        create_env_spec(settings.env) if run is None else create_run_env_spec(run, settings.env)
    )
    if env_spec.schema.has_text:
        raise UserError(f"{env_spec.env_id} has Text spaces, which collect cannot write.")
    if run is None:
        normalizer = fit_normalizer.create_env_normalizer(env_spec)
        policy, params = create_uniform_policy(normalizer.action_space), {}
        algorithm = "uniform random actions"
    else:
        normalizer, policy, params = run.normalizer, run.policy, run.state.params
        algorithm = f"dt_jax {settings.method}"
    if normalizer.action_space.has_long_ids:
        raise UserError(f"collect keeps actions in float32, {LONG_IDS_HINT}")

    runner = RolloutRunner(
        env_spec, normalizer, console.log_warning, keeps_images=True, dtype=np.float64
    )
    count, datasets = settings.eval.episodes, []
    round_size = 4 if env_spec.observation_space.image_shape else _ROUND
    with contextlib.closing(console.ProgressBar("Collecting", count, "episodes")) as progress:
        for first in range(0, count, round_size):
            seeds = EpisodeSeeds.from_seed(
                settings.seed, "collection", range(first, min(first + round_size, count))
            )
            trajectories = runner.run_episodes(
                policy, params, seeds, settings.eval.target_return or 0.0
            )
            datasets.append(trajectories.to_episodes())
            if first == 0:
                steps = datasets[0].steps * count // len(datasets[0])
                _check_dataset_size(steps, steps * datasets[0].observations[0].nbytes)
            progress.update(first + round_size)
    episodes = concatenate_episodes(datasets)
    if run is not None:  # whose columns may be in another order than the environment's
        native = create_env_spec(settings.env)
        episodes = replace(episodes, fields=env_spec.fields, schema=env_spec.schema)
        layout = native.fields, native.schema, env_spec.sizes
        episodes = align_to_schema(native.env_id, *layout, episodes, "The run")
    if len(episodes) < count:
        console.log_warning(f"{count - len(episodes)} episodes gave NaN and are left out.")
    env = env_spec.make(max_episode_steps=env_spec.horizon)
    with contextlib.closing(env):
        return episodes, minari_datasets.write_minari(dataset_id, episodes, env, algorithm)


def _check_dataset_size(steps: int, size: int) -> None:
    try:
        memory_limit.check_memory_limit(steps, size)
    except TooLargeError as error:
        raise UserError(f"The dataset would be too large. {error} Lower --episodes.") from error


def create_uniform_policy(space: ActionSpace) -> Policy:
    def select_action(params: Params, window: Window, noise: Noise) -> Window:
        if space.choices:
            index = noise.bits(1) % np.uint32(space.choices)
            return window.with_last_action(index.astype(jnp.float32))
        samples = noise.symmetric_uniform(space.size)
        indices = jnp.floor((samples + 1) / 2 * np.array(space.counts))
        return window.with_last_action(jnp.where(space.is_discrete, indices, samples))

    return Policy(select_action, 1)
