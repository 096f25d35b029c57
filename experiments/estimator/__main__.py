"""Trains policies from poor to good on logs alone, and sets their estimates beside the truth."""

import argparse
import itertools
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from dt_jax import presets
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.common.errors import UserError
from dt_jax.config.overrides import override_settings
from dt_jax.config.scales import SCALES
from dt_jax.runtime import console
from dt_jax.tools.dynamics import learned_env
from dt_jax.tools.ope import estimator
from dt_jax.tools.ope.api import estimate_runs
from experiments.common.runner import finish_run
from experiments.common.tables import format_markdown_table
from experiments.estimator import truth
from experiments.estimator.tasks import Task, tasks

_UPDATES = {"bc": 3000, "iql": 3000, "guided_dt": 3000, "dt": 2000}  # policies need only differ
_DEFAULT_TASKS = ("cold_store", "cartpole", "reacher", "warehouse", "turbine")
_EXPLOITING_STEPS = 24_000, 200  # the second is for the smoke scale


# Each policy's method and config changes. The exploiter starts from guided DT.
_POLICIES: dict[str, tuple[str, dict[str, Any]]] = {
    "untrained_bc": ("bc", {"offline.updates": 10}),
    "top_bc": ("bc", {"data.top_percent": 10}),
    "iql": ("iql", {}),
    "guided_dt": ("guided_dt", {}),
    "dt": ("dt", {}),
}


def train_policies(
    directory: Path, data: dict[str, Any], scale: str, seed: int, names: Sequence[str]
) -> dict[str, Path]:
    def train_policy(name: str, method: str, changes: dict[str, Any]) -> Path:
        settings = read_config(presets.experiment(method, None, scale), data | {"seed": seed})
        updates = settings.offline.updates or _UPDATES[method]
        budget = {"offline.updates": updates, "optimizer.decay_updates": updates}
        if method == "guided_dt":
            budget["guidance.ramp_updates"] = updates // 3
        return finish_run(override_settings(settings, budget | changes), directory / name)

    runs = {name: train_policy(name, *_POLICIES[name]) for name in _POLICIES if name in names}
    if "guided_dt" not in runs:
        return runs
    # The worst case: it trains in the estimator's own dynamics model, with no penalty.
    online = {"env.id": "learnt", "online.env_steps": _EXPLOITING_STEPS[scale == "smoke"]}
    online |= {"init_from": str(runs["guided_dt"]), "offline.updates": 0}
    with mock.patch.multiple(learned_env, SEED=estimator.SEED, MAX_PENALTY=0):
        return runs | {"exploiter": train_policy("exploiter", "guided_dt", online)}


def summary(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Of any number of seeds. A true gain is the true return less the behavior policy's."""
    earned, true_gain, mean, gain, verdict, interval, gain_interval = (
        np.array([each[key] for each in entries])
        for key in (
            "truth",
            "true_gain",
            "return_mean",
            "gain",
            "verdict",
            "interval",
            "gain_interval",
        )
    )
    widths, gain_widths = np.ptp(interval, axis=1) / 2, np.ptp(gain_interval, axis=1) / 2
    verdicts = ((verdict == each).sum() for each in ("better", "no evidence", "worse", "untrusted"))
    return {
        "true gains": f"{true_gain.min():.3g} to {true_gain.max():.3g}",
        "median miss": f"{np.median(abs(gain - true_gain)):.3g}",
        "median half-width": f"{np.median(gain_widths):.3g}",
        "beside the return's": f"{np.median(gain_widths / widths):.2f}",
        "gains covered": f"{(abs(gain - true_gain) <= gain_widths).sum()} of {len(entries)}",
        "returns covered": int((abs(mean - earned) <= widths).sum()),
        "better, no evidence, worse, untrusted": ", ".join(map(str, verdicts)),
        "wrongly better": int(((verdict == "better") & (true_gain < 0)).sum()),
    }


def measure(name: str, task: Task, seed: int, flags: argparse.Namespace) -> list[dict[str, Any]]:
    shared = flags.root / f"{name}_{flags.scale}_{flags.steps}"
    directory = shared / "_".join([*flags.policies, flags.max_action_change, f"seed{seed}"])
    if (kept := directory / "estimates.json").exists():
        return json.loads(kept.read_text())
    data = task.logs(directory, seed, flags.steps) | {
        "limits.max_action_change": flags.max_action_change
    }
    runs = train_policies(directory, data, flags.scale, seed, flags.policies)
    episodes = task.episodes if flags.scale != "smoke" else 4
    truths = [truth.measure_run(each, task, episodes) for each in runs.values()]
    truths += [truth.measure_rule(each, task, episodes) for each in task.rules]
    logged, started = truth.measure_behavior_policy(shared, task, flags.steps), time.monotonic()
    entries = estimate_runs([*runs.values(), *task.rules], None, {}, console.log_warning)
    console.log_warning(f"Estimating took {time.monotonic() - started:.0f} s.")
    for entry, true_return in zip(entries, truths, strict=True):
        entry |= {"truth": true_return, "true_gain": true_return - logged}
        (low, high), reasons = entry["gain_interval"], " ".join(entry["reasons"])
        policy, gain = Path(entry["workdir"]).name, entry["true_gain"]
        console.log_warning(
            f"{policy} gains {gain:.4g}, estimated at {low:.4g} to {high:.4g}. {reasons}"
        )
    kept.write_text(json.dumps(entries, indent=2) + "\n")
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--tasks",
        nargs="+",
        choices=tasks(None),
        default=_DEFAULT_TASKS,
    )
    add("--twin", type=Path, metavar="FILE", help="of hopper-medium, for the task hopper")
    add("--steps", type=int, default=20_000, help="in each task's logs, but for the twin")
    add("--policies", nargs="+", choices=_POLICIES, default=list(_POLICIES))
    add("--max_action_change", default="none", metavar="X", help="the policies' rate limit")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--scale", choices=SCALES, default="small")
    add("--root", type=Path, default=Path("runs/experiments/estimator"))
    flags = parser.parse_args()
    try:
        rows = {}
        for name in flags.tasks:
            by_seed = (measure(name, tasks(flags.twin)[name], seed, flags) for seed in flags.seeds)
            rows[name] = summary(list(itertools.chain.from_iterable(by_seed)))
    except UserError as error:
        parser.exit(2, f"{error}\n")
    print(format_markdown_table("estimates against the truth", rows))


if __name__ == "__main__":
    main()
