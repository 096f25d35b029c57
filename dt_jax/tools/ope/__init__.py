"""Off-policy evaluation: a policy's return, and its gain over the behavior policy."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dt_jax.common.errors import UserError
from dt_jax.runtime import console


def estimate_returns(
    candidates: Sequence[str | os.PathLike[str] | Callable[..., Any]],
    data: Any = None,
    *,
    metrics: Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]] = (),
    baseline: str | os.PathLike[str] | Callable[..., Any] | None = None,
) -> list[dict[str, Any]]:
    """Estimates the return of each of `candidates` by off-policy evaluation.

    Args:
        candidates: Run directories, and rules. A rule is a function from one observation to one
            action, in the forms that a policy's `act` takes and returns.
        data: The logged episodes, in any form that `train` takes. By default each run is evaluated
            on its own data, and a rule on the first run's.
        metrics: Functions like a reward function, in a list or by name. Each entry's `metrics` has
            their means per step under that candidate.
        baseline: The run or rule over which the gain is, in place of the behavior policy.

    Returns:
        The entries of `dt-jax estimate --json`, one for each candidate.

    Raises:
        UserError: If a candidate or the data is invalid, or they do not fit each other.
    """
    from dt_jax.tools.ope.api import estimate_runs  # SciPy's statistics are slow to import

    if isinstance(candidates, str | os.PathLike) or callable(candidates) or not len(candidates):
        raise UserError(
            f"candidates must be a list of run directories and rules, not {candidates!r}."
        )
    by_name = _name_metrics(metrics)
    return estimate_runs(
        candidates, data, {}, console.log_warning, metrics=by_name, baseline=baseline
    )


def _name_metrics(metrics: Any) -> dict[str, Callable[..., Any]]:
    if not isinstance(metrics, Mapping):
        functions = (
            metrics if isinstance(metrics, list | tuple) else [metrics] * (metrics is not None)
        )
        metrics = {getattr(f, "__name__", type(f).__name__): f for f in functions}
        if len(metrics) < len(functions):
            raise UserError("Two metrics have the same name. Pass metrics as a dict by name.")
    for name, metric in metrics.items():
        if not callable(metric):
            raise UserError(f"The metric {name} must be a function, not {metric!r}.")
    return {str(name): metric for name, metric in metrics.items()}
