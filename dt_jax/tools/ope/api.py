"""Estimating run directories and rules. Each directory keeps its estimate, for `report`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dt_jax.checkpoints.run_directory import RunDirectory
from dt_jax.common.errors import UserError
from dt_jax.data.episodes import Episodes, compute_fingerprint
from dt_jax.inference.checkpoint_selection import open_deployed_run
from dt_jax.inference.saved_run import open_run
from dt_jax.runtime import devices
from dt_jax.tools.ingest.reward_functions import Reward
from dt_jax.tools.ope import step_metrics
from dt_jax.tools.ope.candidates import Candidate, TrainedCandidate
from dt_jax.tools.ope.estimator import Entry, Estimator, Simulation
from dt_jax.tools.ope.logged_data import DatasetCache, check_baseline_fits
from dt_jax.tools.ope.rule_policy import Rule
from dt_jax.training.fit_cache import enable_fit_cache

_REPORT_KEYS = ("time_series",)  # stored for `report`, and not returned


def estimate_runs(
    candidates: Sequence[Any],
    source: Any,
    changes: Mapping[str, Any],
    log_message: Callable[[str], None],
    *,
    metrics: Mapping[str, Reward] | None = None,
    baseline: Any = None,
) -> list[Entry]:
    """Returns an entry for each of the directories, functions and rules that are `candidates`.

    `source` and `changes` replace each run's own `data` settings.
    """
    devices.configure_jax()
    named, metrics = list(map(_get_named_candidate, candidates)), metrics or {}
    baseline_name, baseline = (None, None) if baseline is None else _get_named_candidate(baseline)
    # Every input is validated before any model is fitted.
    datasets = _load_candidate_data(named, DatasetCache(source, changes))
    keys = list(map(compute_fingerprint, datasets))
    for episodes in dict(zip(keys, datasets, strict=True)).values():
        step_metrics.compute_logged_metrics(episodes, metrics)
        if isinstance(baseline, Rule):
            baseline.check_stateless(episodes)
        elif isinstance(baseline, TrainedCandidate):
            check_baseline_fits(baseline.run, str(baseline_name), episodes)

    estimators: dict[str, tuple[Estimator, Simulation | None]] = {}
    entries: list[Entry] = []
    # An accelerator's coarser products would blur neighboring categories.
    with devices.use_full_precision(), enable_fit_cache():
        for (name, candidate), episodes, key in zip(named, datasets, keys, strict=True):
            if key not in estimators:
                estimator = _fit_estimator(episodes, metrics, log_message)
                if baseline:
                    log_message(f"Simulating the baseline, {baseline_name}.")
                estimators[key] = estimator, baseline and estimator.simulate(baseline)
            log_message(f"Estimating {name} ({len(entries) + 1} of {len(named)}).")
            estimator, simulation = estimators[key]
            entry = estimator.estimate(candidate, simulation)
            entries.append({"workdir": name, "baseline": baseline_name} | entry)
            _save_entries(named, keys, entries, log_message)
    return [{k: v for k, v in entry.items() if k not in _REPORT_KEYS} for entry in entries]


def _fit_estimator(
    episodes: Episodes, metrics: Mapping[str, Reward], log_message: Callable[[str], None]
) -> Estimator:
    log_message(
        f"Learning a dynamics model from {len(episodes):,} episodes, {episodes.steps:,} steps."
    )
    estimator = Estimator(episodes, metrics)
    if steps := estimator.world.encoding.memory.steps:
        log_message(f"They need a memory, which reaches back {steps} step{'s' * (steps > 1)}.")
    return estimator


def _get_named_candidate(candidate: Any) -> tuple[str, Candidate]:
    if isinstance(candidate, str | os.PathLike):
        return os.fspath(candidate), TrainedCandidate(open_deployed_run(candidate))
    if callable(candidate):
        candidate = Rule(getattr(candidate, "__name__", type(candidate).__name__), candidate)
    if not isinstance(candidate, Rule):
        raise UserError(f"A candidate must be a run directory or a function, not {candidate!r}.")
    return candidate.name, candidate


def _load_candidate_data(
    named: Sequence[tuple[str, Candidate]], reader: DatasetCache
) -> list[Episodes]:
    """A rule is judged on the logs of the first run."""
    by_run = {
        name: reader.load_for_run(c.run, name)
        for name, c in named
        if isinstance(c, TrainedCandidate)
    }
    shared = next(iter(by_run.values())) if by_run else reader.load_without_run()
    for _, candidate in named:
        if isinstance(candidate, Rule):
            candidate.check_stateless(shared)
    return [
        by_run[name] if isinstance(candidate, TrainedCandidate) else shared
        for name, candidate in named
    ]


def _save_entries(
    named: Sequence[tuple[str, Candidate]],
    keys: Sequence[str],
    entries: Sequence[Entry],
    log_message: Callable[[str], None],
) -> None:
    """Saves the newest entry. A rule has no directory, so it is saved with each run on its data."""
    finished = [
        (entry, isinstance(candidate, Rule))
        for (_, candidate), key, entry in zip(named, keys, entries, strict=False)
        if key == keys[len(entries) - 1]
    ]
    rules = [entry for entry, is_rule in finished if is_rule]
    for entry, is_rule in finished if finished[-1][1] else finished[-1:]:
        if is_rule:
            continue
        workdir = entry["workdir"]
        stored = entry | {"rules": rules, "updates": open_run(workdir).history.updates}
        try:
            RunDirectory(workdir).write_json("estimate.json", stored)
        except (OSError, UserError) as error:  # someone else's run can still be estimated
            log_message(f"The estimate is not saved in {workdir}: {error}")
