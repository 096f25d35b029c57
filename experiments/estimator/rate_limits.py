"""Compares learning within a rate limit with adding that limit to a trained policy."""

import argparse
from pathlib import Path

from dt_jax import presets
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.config.overrides import override_settings
from dt_jax.config.scales import SCALES
from dt_jax.inference.checkpoint_selection import open_deployed_run
from experiments.common.runner import finish_run
from experiments.common.tables import format_markdown_table
from experiments.estimator import truth
from experiments.estimator.tasks import tasks

_RATE_LIMITS = {"cold_store": 0.02, "basin": 0.05}
_STEPS, _EPISODES = 20_000, 1000


def measure_returns(name: str, seed: int, args: argparse.Namespace) -> dict[str, str]:
    task, directory = tasks(None)[name], args.root / f"{args.method}_{name}_{args.scale}_{seed}"
    limit = {"limits.max_action_change": _RATE_LIMITS[name]}
    data = task.logs(directory, seed, _STEPS) | {"seed": seed}
    settings = read_config(presets.experiment(args.method, None, args.scale), data)
    unlimited = open_deployed_run(finish_run(settings, directory / "unlimited"))
    limited = finish_run(override_settings(settings, limit), directory / "limited")
    runs = {
        "no limit": unlimited,
        "limited afterwards": unlimited.with_settings(override_settings(unlimited.settings, limit)),
        "learned within it": open_deployed_run(limited),
    }
    returns = {
        key: f"{truth.measure_return(run, task, _EPISODES):.1f}" for key, run in runs.items()
    }
    print(name, seed, returns, flush=True)
    return returns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=_RATE_LIMITS, default=list(_RATE_LIMITS))
    add("--method", choices=("guided_dt", "flow_pdt"), default="guided_dt")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--scale", choices=SCALES, default="small")
    add("--root", type=Path, default=Path("runs/experiments/rate_limits"))
    args = parser.parse_args()
    rows = {
        f"{name}, seed {seed}": measure_returns(name, seed, args)
        for name in args.tasks
        for seed in args.seeds
    }
    print(format_markdown_table("return per episode", rows))


if __name__ == "__main__":
    main()
