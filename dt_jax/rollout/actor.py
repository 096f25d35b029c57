"""Runs a policy step by step. Its context is the `Window` that the sampler would gather."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dt_jax.common.agent import Policy
from dt_jax.common.batch import Window
from dt_jax.common.normalization import Normalizer
from dt_jax.common.rng import Noise, hash_name
from dt_jax.common.types import Params
from dt_jax.rollout.policy_step import (
    EpisodeCounters,
    compile_prepare,
    create_empty_context,
    preprocess_step,
    step_policy,
)
from dt_jax.runtime.devices import get_compiler_options


class EpisodeSeeds(NamedTuple):
    """The seeds of N episodes, so that none depends on the others in its batch."""

    environment: np.ndarray  # [N] uint32
    policy: np.ndarray  # [N, 2] uint32

    @classmethod
    def from_seed(cls, seed: int, purpose: str, episodes: range) -> "EpisodeSeeds":
        entropy = ([seed, int(hash_name(purpose)), episode] for episode in episodes)
        states = np.array(
            [np.random.SeedSequence(sequence).generate_state(3) for sequence in entropy]
        )
        return cls(states[:, 0], states[:, 1:])

    def select_episodes(self, episodes: Any) -> "EpisodeSeeds":
        return EpisodeSeeds(self.environment[episodes], self.policy[episodes])


@functools.lru_cache(maxsize=32)
def _compile_act(policy: Policy, device: Any) -> Any:
    def act(
        params: Params, window: Window, inputs: Array, *optional_inputs: Any
    ) -> tuple[Window, Array]:
        floats = jax.lax.bitcast_convert_type(inputs[:, 3:], jnp.float32)
        timesteps, noise = inputs[:, 2].astype(jnp.int32), Noise(inputs[:, :2])
        window = step_policy(
            policy, params, window, floats[:, 1:], floats[:, 0], timesteps, noise, *optional_inputs
        )
        return window, window.actions[:, -1]

    # A GPU that writes the actions to the host's memory itself spares a transfer and its wait.
    to_host = None
    if device.platform == "gpu":
        to_host = jax.sharding.make_single_device_sharding(device, memory_kind="pinned_host")
    options = get_compiler_options(device.platform)
    return jax.jit(act, donate_argnums=1, out_shardings=(None, to_host), compiler_options=options)


_with_last_action = jax.jit(Window.with_last_action, donate_argnums=0)


class BatchedActor:
    """Runs a policy in `env_count` host environments: raw observations in, raw actions out."""

    def __init__(
        self,
        policy: Policy,
        params: Params,
        normalizer: Normalizer,
        env_count: int,
        device: Any,
    ) -> None:
        self._act, self._normalizer = _compile_act(policy, device), normalizer
        self._device = device
        self._params = jax.device_put(compile_prepare(policy)(params), device)
        self.window = jax.device_put(create_empty_context(policy, normalizer, env_count), device)
        self._returns_to_go, self._targets = np.zeros((2, env_count))
        space = normalizer.action_space
        self._action_type, self._is_normalized = space.dtype, space == space.continuous(space.size)
        # A transfer costs more than its size, so key, timestep, return and observation share one.
        self._inputs = np.zeros((env_count, 4 + normalizer.observation_space.size), np.uint32)
        self.timesteps = self._inputs[:, 2]  # [B], of the next actions
        self._returns = self._inputs.view(np.float32)[:, 3]
        self._observations = self._inputs.view(np.float32)[:, 4:]
        self._previous_actions = None  # [B, A] in the user's units, under a rate limit
        if policy.has_rate_limit:
            self._previous_actions = np.full((env_count, space.size), np.nan)

    def start_episode(self, env_index: int, key: np.ndarray, target_return: float) -> None:
        self._inputs[env_index, :2], self._inputs[env_index, 2] = key, 0
        self._returns_to_go[env_index] = self._targets[env_index] = target_return
        if self._previous_actions is not None:
            self._previous_actions[env_index] = np.nan

    def act(
        self,
        observations: np.ndarray,
        rewards: np.ndarray,
        goals: np.ndarray | None = None,
        allowed: np.ndarray | None = None,
    ) -> np.ndarray:
        """Actions [B, A] for `observations` [B, O], given the previous step's `rewards` [B]."""
        counters = EpisodeCounters(self.timesteps, 0, self._returns_to_go, self._targets)
        counters, step = preprocess_step(
            self._normalizer,
            counters,
            observations,
            rewards,
            goals,
            allowed,
            self._previous_actions,
        )
        self.timesteps[:], self._returns_to_go[:] = counters.timesteps, counters.returns_to_go
        if np.count_nonzero(counters.reset_counts):
            keys: Any = self._inputs[:, :2]
            keys[:] = Noise(keys).advance_episodes(counters.reset_counts[:, None]).keys
        self._observations[:], self._returns[:] = step.observations, step.returns
        self.window, actions = self._act(
            self._params, self.window, self._inputs, step.goals, step.allowed, step.previous_actions
        )
        actions = np.asarray(actions)  # blocks, so the inputs may then be overwritten
        self.timesteps += 1
        if not self._is_normalized:
            actions = self._normalizer.action_space.decode(actions)
        if self._previous_actions is not None:
            self._previous_actions[:] = actions
        return actions.astype(self._action_type)

    def replace_actions(self, executed: np.ndarray) -> None:
        """Records the raw actions [B, A] that were `executed`, which are NaN where none was."""
        if self._previous_actions is not None:
            self._previous_actions[:] = executed
        encoded = self._normalizer.action_space.encode_nearest(np.nan_to_num(executed))
        self.window = _with_last_action(self.window, encoded.astype(np.float32))

    def get_state(self) -> dict[str, Any]:
        """Returns the state of the episodes in progress, as NumPy arrays."""
        state = {
            "window": self.window._asdict(),
            "returns_to_go": self._returns_to_go,
            "targets": self._targets,
            "inputs": self._inputs,
            "previous_actions": self._previous_actions,
        }
        return jax.tree.map(np.array, state)

    def set_state(self, state: dict[str, Any]) -> None:
        self._returns_to_go[:], self._targets[:] = state["returns_to_go"], state["targets"]
        self._inputs[:] = state["inputs"]
        if self._previous_actions is not None:
            self._previous_actions[:] = state["previous_actions"]
        window = jax.tree.map(np.array, Window(**state["window"]))
        self.window = jax.device_put(window, self._device)
