"""Regenerates a medium-replay dataset: the whole replay buffer of a SAC run.

  python -m experiments.replay_dataset hopper --seed=0 --out=twins/hopper_medium_replay-v2.sac.hdf5

SAC stops once its last 20 episodes earn the mean return of D4RL's medium data, and all its episodes
earn that of D4RL's medium-replay data. The command then compares the buffer with that dataset. If
it is interrupted, run it again to resume.
"""

import argparse
import contextlib
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

import dt_jax
from dt_jax import presets
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.common.errors import UserError
from dt_jax.config.scales import SCALES
from dt_jax.config.settings import Settings
from dt_jax.data.episodes import Episodes
from dt_jax.envs.mujoco.locomotion import LOCOMOTION_TASKS
from dt_jax.jobs.job import Job
from dt_jax.runtime.atomic_write import write_atomically
from dt_jax.training import loop
from dt_jax.training.evaluation import normalize_return
from experiments.common.formats import to_flat_arrays, write_hdf5
from experiments.common.runner import parse_changes
from experiments.common.tables import format_markdown_table


class DatasetStatistics(NamedTuple):
    episodes: int
    steps: int
    mean_return: float
    max_return: float


# From the PDT authors' statistics of D4RL's v2 files.
MEDIUM_RETURNS = {"hopper": 1422.06, "walker2d": 2852.09, "halfcheetah": 4770.34, "ant": 3051.06}
REPLAY_STATISTICS = {
    "hopper": DatasetStatistics(2041, 402_000, 467.30, 3192.93),
    "walker2d": DatasetStatistics(1093, 302_000, 682.70, 4132.00),
    "halfcheetah": DatasetStatistics(202, 202_000, 3093.29, 4985.14),
    "ant": DatasetStatistics(485, 302_000, 976.05, 3734.88),
}
WINDOW_EPISODE_COUNT = 20
_SAC_CHANGES = {"online.env_steps": 990_000, "online.warmup_steps": 1000, "eval.episodes": 0}


def collect_replay_buffer(settings: Settings, run_directory: Path, robot: str) -> Episodes:
    """Trains SAC until its returns reach those of D4RL's data for `robot`, or its budget ends."""
    with Job(settings, run_directory).open() as job:
        (run,) = job.runs
        assert run.buffer is not None
        with contextlib.closing(loop.run_phases(job.plan, job.runs)) as training:
            while not has_reached_returns(run.buffer.returns, robot):
                if next(training, None) is None:
                    print("online.env_steps ended before SAC reached D4RL's returns.")
                    break
        return run.buffer.get_episodes()


def has_reached_returns(returns: np.ndarray, robot: str) -> bool:
    """Our SAC first reaches the medium level sooner than D4RL's, so the whole mean counts too."""
    return bool(
        len(returns) >= WINDOW_EPISODE_COUNT
        and returns[-WINDOW_EPISODE_COUNT:].mean() >= MEDIUM_RETURNS[robot]
        and returns.mean() >= REPLAY_STATISTICS[robot].mean_return
    )


def compare_with_d4rl(robot: str, episodes: Episodes, sample: Episodes | None) -> dict[str, Any]:
    """Returns a row for `episodes`, for D4RL's dataset, and for any `sample` of that dataset."""
    references = LOCOMOTION_TASKS[robot].reference_returns
    assert references

    def create_row(statistics: DatasetStatistics) -> dict[str, Any]:
        return statistics._asdict() | {
            "score": normalize_return(statistics.mean_return, references)
        }

    def describe_dataset(dataset: Episodes) -> dict[str, Any]:
        returns = np.asarray(dataset.returns, float)
        statistics = DatasetStatistics(len(dataset), dataset.steps, returns.mean(), returns.max())
        quartiles = np.percentile(returns, (25, 50, 75)).tolist()
        return create_row(statistics) | {"return quartiles": quartiles}

    rows = {"regenerated": describe_dataset(episodes), "D4RL": create_row(REPLAY_STATISTICS[robot])}
    if sample is not None:
        test = stats.ks_2samp(episodes.returns, sample.returns)
        distance = {"Kolmogorov-Smirnov distance": test.statistic, "p": test.pvalue}
        rows["sample of D4RL"] = describe_dataset(sample) | distance
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("robot", choices=REPLAY_STATISTICS)
    add("--out", type=Path, required=True, help="the new HDF5 file")
    add("--seed", type=int, default=0)
    add("--sample", metavar="FILE", help="episodes of D4RL's dataset, to compare the returns with")
    add("--scale", choices=SCALES, default="paper", help="of SAC")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="SAC's config keys to change")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"--out={args.out} exists")

    run_directory = args.out.with_name(f".{args.out.name}.seed{args.seed}.run")
    try:
        sample = dt_jax.load_dataset(args.sample) if args.sample else None
        changes = _SAC_CHANGES | {"seed": args.seed} | parse_changes(args.set)
        settings = read_config(presets.experiment("sac", args.robot, args.scale), changes)
        with contextlib.redirect_stdout(sys.stderr):
            episodes = collect_replay_buffer(settings, run_directory, args.robot)
    except UserError as error:
        parser.exit(2, f"{error}\n")
    with write_atomically(args.out) as temporary_path:
        write_hdf5(temporary_path, to_flat_arrays(episodes))
    shutil.rmtree(run_directory)
    print(format_markdown_table(args.robot, compare_with_d4rl(args.robot, episodes, sample)))


if __name__ == "__main__":
    main()
