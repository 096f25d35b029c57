"""Chooses the backend, devices and threads of a rollout, and shards it over the hosts."""

import contextlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from dt_jax.common.agent import Policy
from dt_jax.common.errors import UserError
from dt_jax.common.normalization import Normalizer
from dt_jax.common.types import Params
from dt_jax.config.settings import Backend
from dt_jax.envs.env_spec import EnvSpec
from dt_jax.rollout.actor import BatchedActor, EpisodeSeeds
from dt_jax.rollout.device_rollout import run_compiled_episodes
from dt_jax.rollout.host_rollout import run_host_episodes
from dt_jax.rollout.trajectories import Trajectories
from dt_jax.runtime import devices, distributed

# A paper-size DT gains little from larger batches, which idle once the queue is empty.
_CPU_ENV_COUNT = 10
# Below this many multiplications a step, a round trip to the accelerator costs more than it saves.
_MIN_ACCELERATOR_MULTIPLIES = 3e6


def select_inference_devices(policy: Policy, params: Params, episodes: int) -> list[Any]:
    multiply_count = sum(leaf.size for leaf in jax.tree.leaves(params)) * policy.context * episodes
    if devices.has_accelerator() and multiply_count >= _MIN_ACCELERATOR_MULTIPLIES:
        return jax.local_devices()[:1]
    return devices.get_host_devices()[: min(episodes, devices.count_cores())]


@dataclass(frozen=True)
class RolloutRunner:
    env_spec: EnvSpec
    normalizer: Normalizer
    log_message: Callable[[str], None] = lambda _: None
    keeps_images: bool = False  # a score needs none, and an Atari episode's may take 190 MB
    dtype: type = np.float32  # in which host environments are recorded
    _compiled: set[tuple[Policy, int]] = field(default_factory=set)

    def select_backend(self, episodes: int) -> Backend:
        return self.env_spec.select_backend(
            math.ceil(episodes / jax.process_count()),
            accelerator=devices.has_accelerator(),
            cores=devices.count_cores(),
        )

    def run_episodes(
        self, policy: Policy, params: Params, seeds: EpisodeSeeds, target_return: float
    ) -> Trajectories:
        """Runs an episode for each of `seeds`, sharded over the hosts, and gathers them."""
        count = len(seeds.environment)
        backend, local_seeds = (
            self.select_backend(count),
            seeds.select_episodes(distributed.get_local_slice(count)),
        )
        if not len(local_seeds.environment):
            trajectories = self._allocate_trajectories(0)
        elif backend in ("mjx", "jax"):
            trajectories = self._run_on_devices(policy, params, local_seeds, target_return)
        else:
            trajectories = self._run_on_host(backend, policy, params, local_seeds, target_return)
        trajectories = distributed.gather_shards(trajectories, count)
        if trajectories.failed.any():
            self.log_message(trajectories.describe_first_failure())
        return trajectories

    @property
    def _mask_size(self) -> int:
        """The action mask's size, or 0 if the policy was trained without masks."""
        return 0 if self.normalizer.masked is None else self.normalizer.action_space.mask_size

    def _allocate_trajectories(self, count: int) -> Trajectories:
        env_spec, space = self.env_spec, self.env_spec.observation_space
        dtype = np.uint8 if space.image_shape else self.dtype
        has_images = space.image_shape or env_spec.schema.images
        recorded_size = 1 if has_images and not self.keeps_images else space.size
        sizes = count, env_spec.horizon, recorded_size, env_spec.action_space.size
        return Trajectories.allocate(*sizes, dtype, self._mask_size, self.dtype)

    def _run_on_host(
        self,
        backend: Backend,
        policy: Policy,
        params: Params,
        seeds: EpisodeSeeds,
        target_return: float,
    ) -> Trajectories:
        count = len(seeds.environment)
        trajectories, workers = (
            self._allocate_trajectories(count),
            select_inference_devices(policy, params, count),
        )
        if backend == "gymnasium" and not self.env_spec.env_id.startswith("dt_jax/"):
            workers = workers[:1]  # a user's environment need not be safe on threads
        env_count = math.ceil(count / len(workers))
        if workers[0].platform == "cpu":
            # At least `_CPU_ENV_COUNT` environments, and more if each would run over ten episodes.
            env_count = min(env_count, max(_CPU_ENV_COUNT, min(env_count // 10, 64)))
        threads = max(devices.count_cores() // len(workers), 1)

        def run_worker(index: int) -> None:
            env = self.env_spec.create_host_env(backend, env_count, threads, self._mask_size)
            with contextlib.closing(env):
                actor = BatchedActor(policy, params, self.normalizer, env.env_count, workers[index])
                queue = range(index, count, len(workers))
                size = self.env_spec.observation_space.size
                run_host_episodes(
                    env, actor, env.env_count, queue, seeds, target_return, trajectories, size
                )

        _map_on_threads(run_worker, len(workers))
        return trajectories

    def _run_on_devices(
        self, policy: Policy, params: Params, seeds: EpisodeSeeds, target_return: float
    ) -> Trajectories:
        if self._mask_size and not hasattr(self.env_spec.create_pure_env(), "allowed"):
            raise UserError(
                f"This policy was trained with action masks, and {self.env_spec.env_id} has none."
            )
        count = len(seeds.environment)
        workers = jax.local_devices()[: min(count, devices.count_cores())]
        width = math.ceil(count / len(workers))
        if (policy, width) not in self._compiled and self.select_backend(count) == "mjx":
            self._compiled.add((policy, width))
            self.log_message(f"Compiling an MJX rollout of {width} environments a device.")

        def run_worker(index: int) -> Trajectories:
            # Every device runs the same number. Duplicates pad the last, and are dropped below.
            local_seeds = seeds.select_episodes(
                np.arange(index * width, (index + 1) * width) % count
            )
            device_params, env = (
                jax.device_put(params, workers[index]),
                self.env_spec.create_pure_env(),
            )
            horizon = self.env_spec.horizon
            return run_compiled_episodes(
                env, policy, device_params, self.normalizer, horizon, local_seeds, target_return
            )

        shards = _map_on_threads(run_worker, len(workers))
        return jax.tree.map(lambda *fields: np.concatenate(fields)[:count], *shards)


def _map_on_threads(function: Callable[[int], Any], count: int) -> list[Any]:
    """XLA and MuJoCo both release the GIL, so threads use all cores."""
    if count == 1:
        return [function(0)]
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))
