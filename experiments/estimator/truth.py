"""What a policy or a rule really earns, in the process itself."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from dt_jax.config.overrides import override_settings
from dt_jax.config.settings import EnvConfig, Settings
from dt_jax.data import segments
from dt_jax.inference.checkpoint_selection import get_deployed_normalizer, open_deployed_run
from dt_jax.inference.saved_run import SavedRun
from dt_jax.rollout.actor import EpisodeSeeds
from dt_jax.rollout.runner import RolloutRunner
from dt_jax.tools import saved_evaluation
from dt_jax.tools.ingest.load import read_source
from experiments.estimator.processes import Rule
from experiments.estimator.tasks import Task

_PIECES, _LEFT_OUT = 100, 10  # of a process that is left running
_LOGGED_TIMES = 25  # as many steps as the logs have, to measure the behavior policy


def measure_return(run: SavedRun, task: Task, episodes: int) -> float:
    segment_count = _PIECES if task.is_continuing else 1
    env_spec = saved_evaluation.create_run_env_spec(
        run, EnvConfig(task.env_id, max_steps=segment_count * task.horizon)
    )
    seeds = EpisodeSeeds.from_seed(0, "truth", range(-(-episodes // segment_count)))
    runner = RolloutRunner(env_spec, get_deployed_normalizer(run))
    record = runner.run_episodes(run.policy, run.state.params, seeds, run.target_return or 0.0)
    if task.is_continuing:
        return _compute_steady_mean(record.rewards, task)
    return float(record.compute_penalized_returns().mean())


def measure_run(directory: Path, task: Task, episodes: int) -> float:
    """As `measure_return`, but the result is stored in the run directory."""
    if not (path := directory / "truth.json").exists():
        path.write_text(json.dumps(measure_return(open_deployed_run(directory), task, episodes)))
    return json.loads(path.read_text())


def measure_rule(rule: Rule, task: Task, episodes: int) -> float:
    if "memory" not in inspect.signature(rule).parameters:
        return measure_steady_state(lambda _, observation: rule(observation), task, episodes)
    memories: dict[Any, dict[str, Any]] = {}  # by the generator that each reset creates

    def act(env: Any, observation: Any) -> Any:
        return rule(observation, memories.setdefault(env.np_random, {}))

    return measure_steady_state(act, task, episodes)


def measure_steady_state(act: Callable[[Any, Any], Any], task: Task, episodes: int) -> float:
    """`act` is given the environment and its observation. It meets the luck that a run does."""
    steps = _PIECES * task.horizon
    env = gymnasium.make(task.env_id, max_episode_steps=steps, disable_env_checker=True)
    seeds = EpisodeSeeds.from_seed(0, "truth", range(-(-episodes // _PIECES))).environment.tolist()
    rewards = np.zeros((len(seeds), steps))
    for seed, own in zip(seeds, rewards, strict=True):
        observation = env.reset(seed=seed)[0]
        for step in range(steps):
            observation, own[step], *_ = env.step(act(env.unwrapped, observation))
    return _compute_steady_mean(rewards, task)


def _compute_steady_mean(rewards: np.ndarray, task: Task) -> float:
    return float(rewards[:, _LEFT_OUT * task.horizon :].mean(dtype=float) * task.horizon)


def measure_behavior_policy(directory: Path, task: Task, steps: int) -> float:
    """From other and longer logs. A twin is its own measure."""
    if not (kept := directory / "logged.json").exists():
        data = override_settings(
            Settings(), task.logs(directory / "long", 999, _LOGGED_TIMES * steps)
        ).data
        returns = segments.select_full_length(read_source(data.source, data)).returns
        kept.write_text(json.dumps(float(np.mean(np.asarray(returns)))))
    return json.loads(kept.read_text())
