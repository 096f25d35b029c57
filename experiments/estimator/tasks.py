"""Processes whose simulator is known, and logs of each, as the config keys that read them."""

import csv
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.config.settings import DataConfig
from dt_jax.envs import cold_store
from dt_jax.envs.mujoco.locomotion import LOCOMOTION_TASKS
from dt_jax.envs.toy import TOYS
from dt_jax.runtime.atomic_write import write_atomically
from dt_jax.tools.datagen import scripted
from dt_jax.tools.datagen.cold_store import with_default_columns, write_log_files
from experiments.common.formats import to_flat_arrays, write_hdf5
from experiments.estimator.processes import (
    RULES,
    Basin,
    Process,
    RegulatedTank,
    Rule,
    Tank,
    Turbine,
    Warehouse,
)

_CARTPOLE_HORIZON = 200


class Task(NamedTuple):
    env_id: str
    horizon: int
    episodes: int  # that measure a policy's true return
    logs: Callable[
        [Path, int, int], dict[str, Any]
    ]  # from a directory, a seed and a number of steps
    is_continuing: bool = False
    rules: tuple[Rule, ...] = ()


def _cold_store(_: Path, seed: int, steps: int) -> dict[str, Any]:
    data = with_default_columns(DataConfig(builtin_episodes=steps // cold_store.HOURS))
    columns = {f"data.columns.{k}": v for k, v in dataclasses.asdict(data.columns).items()}
    source = str(write_log_files(data, seed + 1))
    layout = {"data.split_every": data.split_every, "data.missing": data.missing}
    return {"data.source": source} | layout | columns


def _cartpole(directory: Path, seed: int, steps: int) -> dict[str, Any]:
    """A controller that balances, and that takes up to every action at random, by episode."""
    env = gymnasium.make("CartPole-v1", max_episode_steps=_CARTPOLE_HORIZON)
    rng, path = np.random.default_rng(seed), directory / "cartpole.csv"
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        log = csv.writer(file)
        log.writerow([*(f"obs_{i}" for i in range(4)), "action", "reward", "terminal", "timeout"])
        while steps > 0:
            observation, randomness = env.reset(seed=int(rng.integers(2**31)))[0], rng.random()
            ends = [False, False]
            while not any(ends):
                wanted = int(observation @ [0.05, 0.3, 3, 1] > 0)
                action = rng.integers(2) if rng.random() < np.sqrt(randomness) else wanted
                following, reward, *ends, _ = env.step(action)
                log.writerow([*observation, action, reward, *map(int, ends)])
                observation, steps = following, steps - 1
    return {"data.source": str(path)}


def _reacher(directory: Path, seed: int, steps: int) -> dict[str, Any]:
    toy, path = TOYS["reacher"], directory / "reacher.hdf5"
    episodes = scripted.generate_toy_data(
        f"reacher-{seed}", toy, "medium-replay", steps // toy.horizon
    )
    with write_atomically(path) as temporary_path:
        write_hdf5(temporary_path, to_flat_arrays(episodes))
    return {"data.source": str(path)}


def _stream(process: type[Process], directory: Path, seed: int, steps: int) -> dict[str, Any]:
    env, rng, path = process(), np.random.default_rng(seed), directory / "stream.csv"
    observation = env.reset(seed=10**6 + seed)[0]
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        log = csv.writer(file)
        for step in range(steps):
            if step % (steps if process.has_one_operator else process.segment_length) == 0:
                operator = process.operator(rng)
            action = operator(observation)
            following, reward, *_ = env.step(action)
            log.writerows([[*observation, *action, "reward"]] * (step == 0))
            log.writerow([*observation.values(), *action.values(), reward])
            observation = following
    columns = {
        "data.columns.observations": ",".join(observation),
        "data.columns.actions": ",".join(action),
    }
    return {"data.source": str(path), "data.split_every": process.segment_length} | columns


def _running(process: type[Process], pieces: int) -> Task:
    logs = functools.partial(_stream, process)
    return Task(
        f"{process.__name__}-v0", process.segment_length, pieces, logs, True, RULES[process]
    )


def tasks(hopper_twin: Path | None) -> dict[str, Task]:
    def hopper(*_: Any) -> dict[str, Any]:
        if hopper_twin is None:
            raise UserError("hopper needs --twin, a file from `python -m experiments.twin`.")
        return {"data.source": str(hopper_twin)}

    return {
        "cold_store": Task(
            cold_store.ENV_ID, cold_store.HOURS, 4000, _cold_store, is_continuing=True
        ),
        "cartpole": Task("CartPole-v1", _CARTPOLE_HORIZON, 600, _cartpole),
        "reacher": Task(TOYS["reacher"].env_id, TOYS["reacher"].horizon, 2000, _reacher),
        "hopper": Task(LOCOMOTION_TASKS["hopper"].env_id, 1000, 40, hopper),
        "warehouse": _running(Warehouse, 8000),
        "turbine": _running(Turbine, 2000),
        "tank": _running(Tank, 2000),
        "regulated_tank": _running(RegulatedTank, 2000),
        "basin": _running(Basin, 2000),
    }
