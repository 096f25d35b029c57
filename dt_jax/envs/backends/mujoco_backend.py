"""A batch of copies of a MuJoCo task in C MuJoCo, stepped on a thread pool."""

import mujoco
import numpy as np
from mujoco.batch import Batch

from dt_jax.common.env_protocols import StepResult
from dt_jax.envs.mujoco.d4rl_physics import load_d4rl_model
from dt_jax.envs.mujoco.locomotion import MujocoTask

_DIVERGENCE_WARNINGS = [
    int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}"))
    for name in ("QPOS", "QVEL", "QACC", "CTRL")
]


class MujocoBatch:
    def __init__(self, task: MujocoTask, env_count: int, threads: int) -> None:
        self.env_count = env_count
        self._task, self._model = task, load_d4rl_model(task)
        self._batch = Batch(self._model, env_count, min(threads, env_count))
        self.position, self.velocity = self._batch.bind("qpos"), self._batch.bind("qvel")
        self._control, self.goals = self._batch.bind("ctrl"), np.zeros((env_count, task.goal_size))
        self._seconds = self._model.opt.timestep * task.frame_skip

    def reset(self, env_index: int, seed: int) -> np.ndarray:
        self._batch.reset([env_index])
        rng = np.random.default_rng(seed)
        self.position[env_index], self.velocity[env_index] = start = self._task.sample_start(
            self._model, rng
        )
        self.goals[env_index] = self._task.sample_goal(rng)
        return self._task.get_observation(*start)

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        is_all = len(env_indices) == len(self.position)
        rows = slice(None) if is_all else env_indices  # a slice is several times as quick
        self._control[rows] = actions
        before = self.position[rows, 0].copy()
        self._batch.step(None if is_all else env_indices, self._task.frame_skip)
        position = self.position[rows].copy()
        if np.count_nonzero(self._batch.warning):
            # MuJoCo resets a diverged simulation, which would look like a healthy state.
            position[self._batch.warning[env_indices][:, _DIVERGENCE_WARNINGS, 1].any(axis=1)] = (
                np.nan
            )
        speed = (position[:, 0] - before) / self._seconds
        return self._task.compute_step_result(
            speed, position, self.velocity[rows], actions, self.goals[rows]
        )

    def close(self) -> None:
        pass
