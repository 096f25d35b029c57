"""Quantities beside the return: the user's own metrics, and the actuators' travel."""

from collections.abc import Mapping

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.data.episodes import MAX_MAGNITUDE, Episodes
from dt_jax.data.terminals import get_next_observations
from dt_jax.rollout.trajectories import Trajectories
from dt_jax.tools.dynamics.world_model import WorldModel
from dt_jax.tools.ingest.reward_functions import Reward, apply_step_function
from dt_jax.tools.ope import return_estimates
from dt_jax.tools.ope.user_units import UserUnits


def _get_counted_steps(world: WorldModel, trajectories: Trajectories) -> np.ndarray:
    """Returns a mask [rollouts, T] of the steps over which a return is estimated too."""
    steps = np.arange(trajectories.rewards.shape[1])
    first = len(steps) // 3 * return_estimates.is_continuing(world)
    return (steps >= first) & (steps < (trajectories.lengths - trajectories.failed)[:, None])


def _average_steps(values: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Returns a value [rollouts] whose mean and standard error are those of the mean per step."""
    sums, counts = np.where(is_counted, values, 0).sum(axis=1), is_counted.sum(axis=1)
    mean = sums.sum() / max(counts.sum(), 1)
    return mean + (sums - mean * counts) / max(counts.mean(), 1e-9)


def _call_metric(
    name: str, metric: Reward, steps: tuple[np.ndarray, np.ndarray, np.ndarray]
) -> np.ndarray:
    values = apply_step_function(metric, f"The metric {name}", *steps)
    if not (np.abs(values) < MAX_MAGNITUDE).all():
        raise UserError(f"The metric {name} returned NaN or infinity.")
    return values


def compute_logged_metrics(logs: Episodes, metrics: Mapping[str, Reward]) -> dict[str, float]:
    """Returns each metric's mean over the logged steps."""
    steps = logs.observations, logs.actions, get_next_observations(logs)[0]
    return {name: float(_call_metric(name, f, steps).mean()) for name, f in metrics.items()}


def compute_metrics(
    units: UserUnits, records: list[Trajectories], metrics: Mapping[str, Reward]
) -> dict[str, np.ndarray]:
    """Returns each metric's mean per step, as [members, rollouts]."""
    results: dict[str, list[np.ndarray]] = {name: [] for name in metrics}
    for trajectories in records if metrics else ():
        is_counted = _get_counted_steps(units.world, trajectories)
        steps = (
            units.decode_observations(trajectories.observations[:, :-1][is_counted]),
            units.decode_actions(trajectories.actions[is_counted]),
            units.decode_observations(trajectories.observations[:, 1:][is_counted]),
        )
        for name, metric in metrics.items():
            values = np.zeros(is_counted.shape)
            values[is_counted] = _call_metric(name, metric, steps)
            results[name].append(_average_steps(values, is_counted))
    return {name: np.array(values) for name, values in results.items()}


def _compute_changes(units: UserUnits, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """A text column has no distance, so it travels 1 whenever it switches."""
    changes = np.abs(after - before)
    return np.where(list(map(bool, units.action_categories)), changes > 0.5, changes)


def compute_logged_travel(units: UserUnits) -> dict[str, float]:
    """Returns each action column's mean absolute change per logged step."""
    actions, rows = units.world.logs.actions, np.flatnonzero(~units.world.steps.begins)
    changes = _compute_changes(units, actions[rows - 1], actions[rows].astype(float))
    return dict(
        zip(units.action_labels, (changes.sum(axis=0) / max(len(rows), 1)).tolist(), strict=True)
    )


def compute_travel(units: UserUnits, records: list[Trajectories]) -> dict[str, np.ndarray]:
    """Returns each action column's mean absolute change per step, as [members, rollouts]."""
    by_member = []
    for trajectories in records:
        actions = units.decode_actions(trajectories.actions)
        changes = _compute_changes(units, actions[:, :-1], actions[:, 1:])
        is_counted = _get_counted_steps(units.world, trajectories)[:, 1:]
        by_member.append([_average_steps(c, is_counted) for c in np.moveaxis(changes, -1, 0)])
    return dict(zip(units.action_labels, np.swapaxes(by_member, 0, 1), strict=True))
