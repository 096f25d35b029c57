"""Finished runs, read from their JSON files and grouped by experiment."""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dt_jax.algorithms import registry
from dt_jax.checkpoints import hub
from dt_jax.checkpoints.migrations import upgrade_estimate
from dt_jax.common.errors import UserError, translate_field_errors, translate_parse_errors
from dt_jax.config.overrides import flatten_config, to_flat_dict
from dt_jax.config.settings import Settings
from dt_jax.envs.mujoco.tasks import find_mujoco_task
from dt_jax.training.evaluation import normalize_return

SIGNATURE = "Written by dt-jax report."  # marks the files that a report may overwrite
# These change how a run is made or watched, not what it is.
_INCIDENTAL = ("seed", "name", "data.source", "compute.", "eval.every_", "env.backend", "init_from")


class FinishedRun(NamedTuple):
    directory: Path
    config: dict[str, Any]  # by dotted key
    result: dict[str, Any]
    rows: list[dict[str, Any]]  # of metrics.jsonl
    estimate: dict[str, Any] | None = None  # if one was made of the final weights

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if "eval/return_mean" in row]


@dataclass
class RunGroup:
    """Runs that differ only in their seed."""

    name: str
    runs: list[FinishedRun]
    paper_score: str | None = None  # for runs with a paper's own data and settings
    label: str | None = None  # the user's name for it in a paper's table or figure

    @property
    def config(self) -> dict[str, Any]:
        return self.runs[0].config

    @property
    def title(self) -> str:
        """The method's."""
        name = self.config["method"]
        return registry.get_method(name).title if name in registry.list_methods() else name

    @property
    def data(self) -> str:
        return (self.runs[0].result["data"] or {"source": "none"})["source"]

    @property
    def measure(self) -> tuple[str, str, str]:
        """Its name, and its section and key in `result.json`."""
        result = self.runs[0].result
        if final := result["final"]:
            if final["normalized_score"] is None:
                return "return", "final", "return_mean"
            return "normalised score", "final", "normalized_score"
        if "action_rmse" in result["held_out"]:
            return "held-out action RMSE", "held_out", "action_rmse"
        return "held-out action error rate", "held_out", "action_error_rate"

    @property
    def values(self) -> np.ndarray:
        _, section, key = self.measure
        return np.array([run.result[section][key] for run in self.runs])

    @property
    def has_rollout_score(self) -> bool:
        """False if it is measured by an error on held-out data, of which less is better."""
        return self.measure[1] == "final"

    @property
    def success_rates(self) -> np.ndarray | None:
        rates = [(run.result["final"] or {}).get("success_rate") for run in self.runs]
        return None if None in rates else np.array(rates)

    @property
    def data_score(self) -> float | None:
        """The dataset's mean return in the group's measure, if the reward is the same."""
        result = self.runs[0].result
        mean_return = (result["data"] or {}).get("return_mean")
        robot = find_mujoco_task(self.config["env.id"])
        is_transfer = robot is not None and robot.reference_returns is None
        if mean_return is None or is_transfer or not self.has_rollout_score:
            return None
        if not (references := result.get("references")):
            return mean_return
        if self.config["data.source"].startswith("dqn:"):  # whose rewards were logged clipped
            return None
        return normalize_return(mean_return, (references["random"], references["expert"]))


def select_essential_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not key.startswith(_INCIDENTAL)}


def describe_experiment(run: FinishedRun) -> dict[str, Any]:
    """Returns all that must be equal for runs to be pooled as seeds.

    Data is identified by its fingerprint, since one dataset may have two names, and two datasets
    one.
    """
    result = run.result
    description = select_essential_keys(run.config) | {
        "data fingerprint": result["data"] and result["data"]["fingerprint"],
        "starts from another run": bool(result["init_from"]),
        "precision": result.get("precision"),
        "stopped early at update": None if result.get("is_complete", True) else result["updates"],
    }
    if result["init_from"] and not result.get("pretraining"):  # which only the path can identify
        description["init_from"] = re.sub(r"seed\d+", "seed*", result["init_from"])
    prefix, pretraining = "init_from: ", result.get("pretraining")
    while pretraining:
        values = select_essential_keys(dict(flatten_config(pretraining["config"])))
        values |= {key: pretraining[key] for key in ("data_fingerprint", "updates")}
        if pretraining["env_steps"]:  # episode lengths make the count of updates vary by seed
            values["updates"] = "online"
        description |= {prefix + key: value for key, value in values.items()}
        prefix, pretraining = prefix + "init_from: ", pretraining["pretraining"]
    return description


def find_groups(directories: Sequence[str], log_message: Callable[[str], None]) -> list[RunGroup]:
    grouped: dict[str, dict[int, FinishedRun]] = {}
    for directory in _find_run_directories(directories):
        if not (directory / "result.json").is_file():
            log_message(f"{directory} has not finished, and is left out.")
            continue
        try:
            with (
                translate_field_errors("its result, config, metrics or estimate"),
                translate_parse_errors(
                    "JSON", json.JSONDecodeError, UnicodeError, FileNotFoundError
                ),
            ):
                run = read_run(directory)
                result, seed = run.result, run.result["seed"]
                scored = result["final"] or result["held_out"]
                experiment = json.dumps(describe_experiment(run), sort_keys=True)
                if scored:
                    _check_numbers(run)
        except UserError as error:
            raise UserError(f"Cannot read the run in {directory}. {error}") from error
        if not scored:
            log_message(f"{directory} was not evaluated, and is left out.")
            continue
        seeds = grouped.setdefault(experiment, {})
        if seeds.setdefault(seed, run) is not run:  # counting it twice would narrow the intervals
            log_message(
                f"{directory} repeats the seed of {seeds[seed].directory}, and is left out."
            )
    if not grouped:
        raise UserError("None of those runs has a result.")
    groups = [[seeds[seed] for seed in sorted(seeds)] for seeds in grouped.values()]
    return [RunGroup(_get_group_name(runs), runs) for runs in groups]


def apply_labels(groups: Sequence[RunGroup], assignments: Sequence[str]) -> None:
    """Labels the groups that have a run in DIR, for each DIR=TEXT. Either may contain "="."""
    for assignment in assignments:
        splits = [
            (assignment[: m.start()], assignment[m.end() :]) for m in re.finditer("=", assignment)
        ]
        for name, label in reversed(splits):
            directory = Path(name).expanduser().resolve()
            members = [
                group
                for group in groups
                if any(run.directory.resolve().is_relative_to(directory) for run in group.runs)
            ]
            if name and label and members:
                for group in members:
                    group.label = label
                break
        else:
            raise UserError(
                f"--label={assignment} must be DIR=TEXT, where DIR holds a reported run."
            )


def _check_numbers(run: FinishedRun) -> None:
    """Raises for what a report could not show, while it is still known whose fault that is."""
    group, result = RunGroup("", [run]), run.result
    numbers = [*group.values, group.data_score or 0, *(row["step"] for row in run.rows)]
    texts = [(result if result["final"] else result["held_out"])["note"], group.data]
    for estimate in [run.estimate, *run.estimate["rules"]] if run.estimate else []:
        low, high = estimate["interval"]
        if estimate["gain"] is not None:
            least, most = estimate["gain_interval"]
            numbers += [least, most, estimate["gain"]]
        texts += [estimate["verdict"], *(rule["workdir"] for rule in estimate.get("rules", ()))]
        numbers += [low, high, *(estimate[k] for k in ("return_mean", "logged_return", "trusted"))]
        texts += estimate["reasons"]
        for name, values in (*estimate["metrics"].items(), *estimate["travel"].items()):
            low, high = values["interval"]
            numbers += [low, high, values["mean"], values["logged"]]
            texts.append(name)
        for item in estimate["sensitivities"]:
            texts += [item["action"], item["observation"]]
            numbers += [item["slope"], item["effect"]]
        for item in estimate["time_series"]:
            texts += [item["name"], *item["categories"]]
            numbers += [*item["policy"], *item["behavior"]]
    if not all(isinstance(item, str) for item in texts) or not all(
        isinstance(item, Real) for item in numbers
    ):
        raise TypeError("a score or step is not a number, or a label is not a string")


def _find_run_directories(directories: Sequence[str]) -> list[Path]:
    by_path: dict[Path, Path] = {}
    for name in directories:
        is_on_hub = name.startswith(hub.HUB_PREFIX)
        directory = hub.download_directory(name) if is_on_hub else Path(name).expanduser()
        if not (inside := sorted(path.parent for path in directory.rglob("metrics.jsonl"))):
            raise UserError(f"There is no run in {directory}.")
        by_path |= {item.resolve(): item for item in inside}
    return list(by_path.values())


def read_run(directory: Path) -> FinishedRun:
    config, result = (
        json.loads((directory / f"{n}.json").read_bytes()) for n in ("config", "result")
    )
    lines = filter(bytes.strip, (directory / "metrics.jsonl").read_bytes().splitlines())
    rows, estimate = list(map(json.loads, lines)), None
    if (path := directory / "estimate.json").is_file():
        estimate = upgrade_estimate(json.loads(path.read_bytes()))
        if estimate["updates"] < max((row["step"] for row in rows), default=0):
            estimate = None
    # A key that is newer than the run has its default. A report needs no method to be installed.
    is_known = config["method"] in registry.list_methods()
    defaults = to_flat_dict(
        registry.get_method(config["method"]).defaults() if is_known else Settings()
    )
    return FinishedRun(directory, defaults | dict(flatten_config(config)), result, rows, estimate)


def _get_group_name(runs: list[FinishedRun]) -> str:
    """The directory, with a star for what differs between the seeds'."""
    names = [str(run.directory) for run in runs]
    shared = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    return "".join(letters[0] for letters in shared) + "*" * (len(names) > 1)
