"""What a report shows of a policy: a simulated time series, and its actions' sensitivities."""

from dataclasses import replace
from typing import Any

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.data.episodes import select_episodes
from dt_jax.rollout.trajectories import Trajectories
from dt_jax.tools.ope.candidates import Candidate
from dt_jax.tools.ope.user_units import UserUnits

_SERIES_STEPS, _MAX_SERIES, _MAX_ACTIONS = 120, 4, 8
_PROBE_STEPS, _MAX_COLUMNS = 8000, 128
_PERTURBATION = 0.2  # in standard deviations
_SWITCH_PROBABILITY = 0.2  # of a categorical field


def build_time_series(
    units: UserUnits, policy: Trajectories, behavior: Trajectories
) -> list[dict[str, Any]]:
    """Returns the first rollout of each, which have the same start state and noise."""
    series: dict[str, np.ndarray] = {}
    names = [*units.observation_labels, *units.action_labels, "reward"]
    for key, trajectories in (("policy", policy), ("behavior", behavior)):
        steps = slice(min(trajectories.lengths[0] - trajectories.failed[0], _SERIES_STEPS))
        columns = (
            units.decode_observations(trajectories.observations[0, steps]),
            units.decode_actions(trajectories.actions[0, steps]),
            trajectories.rewards[0, steps],
        )
        series[key] = np.column_stack(columns).T
    # The observations that the policy moves most.
    size, length = len(units.observation_labels), min(v.shape[1] for v in series.values())
    differences = np.abs(series["policy"][:size, :length] - series["behavior"][:size, :length])
    ranking = np.argsort(-differences.sum(axis=1) / units.world.units.observation_std)
    rows = [*ranking[:_MAX_SERIES], *range(size, len(names) - 1)[:_MAX_SERIES], len(names) - 1]
    categories = [*[()] * size, *units.action_categories, ()]
    return [
        {"name": names[row], "categories": list(categories[row])}
        | {key: values[row].tolist() for key, values in series.items()}
        for row in rows
    ]


def compute_sensitivities(units: UserUnits, candidate: Candidate) -> list[dict[str, Any]]:
    """Returns each action's mean slope in each observation, with the others held fixed.

    Every logged observation is perturbed at random, and the action's change is regressed on that
    perturbation. Correlations in the data therefore have no effect.
    """
    world = units.world
    episodes = select_episodes(world.logs, world.logs.starts < _PROBE_STEPS)
    if episodes.observations.shape[1] > _MAX_COLUMNS:
        return []
    perturbed = replace(episodes, observations=_perturb_observations(units, episodes.steps))
    try:
        before, after = (
            _split_actions(units, candidate.predict_logged_actions(item))
            for item in (episodes, perturbed)
        )
    except UserError:  # a rule need not accept an observation that was never logged
        return []
    stds = world.units.observation_std
    design = (perturbed.observations - episodes.observations) / stds
    changes = np.column_stack([after[name] - before[name] for name in before])
    effects = np.linalg.lstsq(design, changes, rcond=1e-6)[0]
    return [
        {"action": action, "observation": label, "slope": effect / std, "effect": effect}
        for action, column in zip(before, effects.T.tolist(), strict=True)
        for label, effect, std in zip(units.observation_labels, column, stds.tolist(), strict=True)
    ]


def _perturb_observations(units: UserUnits, step_count: int) -> np.ndarray:
    """Returns the first raw observations, each moved to a nearby valid one."""
    rng, logged = np.random.default_rng(0), units.world.steps.observations
    observations = logged[:step_count].astype(float)
    perturbed = observations + _PERTURBATION * rng.choice([-1, 1], observations.shape)
    perturbed = perturbed.clip(logged.min(axis=0), logged.max(axis=0))
    for category in units.world.encoding.categories:
        indices, count = category.find_index(observations), len(category.values)
        others = rng.integers(count, size=step_count)
        if len(category.columns) == 1:  # whose values are in order
            others = (indices + rng.choice([-1, 1], step_count)).clip(0, count - 1)
        indices = np.where(rng.random(step_count) < _SWITCH_PROBABILITY, others, indices)
        perturbed[:, category.columns] = category.values[indices]
    return units.decode_observations(perturbed)


def _split_actions(units: UserUnits, actions: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each numeric column [N], and for each category of a text column its indicator."""
    by_name: dict[str, np.ndarray] = {}
    for label, categories, column in zip(
        units.action_labels, units.action_categories, actions.T.astype(float), strict=True
    ):
        indicators = {f"{label}={name}": 1.0 * (column == i) for i, name in enumerate(categories)}
        by_name |= indicators or {label: column}
    return dict(list(by_name.items())[:_MAX_ACTIONS])
