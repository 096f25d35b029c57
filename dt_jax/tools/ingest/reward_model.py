"""Predicts the missing rewards with an ensemble that is trained on the labeled steps."""

import functools
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from dt_jax.common.errors import UserError
from dt_jax.common.types import Params
from dt_jax.data import statistics
from dt_jax.data.episodes import Episodes, split_into_chunks
from dt_jax.data.terminals import get_next_observations
from dt_jax.runtime import devices
from dt_jax.training.regression import Regression, RegressionNetwork, Rows, compute_update_count

_MEMBER_COUNT = 5  # each is tested on the fifth of the labels that it does not learn from
_MIN_LABELS = 50
_MIN_EXPLAINED = 0.3  # of the rewards' variance. Noise leaves some unexplained by any model.
_MAX_LEVELS = 16  # of an action's column that is also shown as one-hot
_NETWORK = RegressionNetwork(1, layers=2, width=64)


def with_predicted_rewards(episodes: Episodes) -> Episodes:
    """Fills the missing rewards, or raises an error if the ensemble cannot predict them."""
    labelled = episodes.labelled
    if labelled is None or episodes.rewards is None:
        return episodes
    labels = episodes.rewards[labelled].astype(float)
    summary = f"{len(labels):,} of the {episodes.steps:,} steps have rewards"
    hint = (
        "Give more episodes their rewards, add the columns that rewards depend on, or name a "
        "function with --config.data.reward=FILE.py:NAME. To train with no rewards, add "
        "--config.data.columns.rewards=none."
    )
    if episodes.has_images:
        raise UserError(f"Only {summary}, and rewards are not learned from images. {hint}")
    if len(labels) < _MIN_LABELS:
        raise UserError(f"Only {summary}, and {_MIN_LABELS} are needed to learn from. {hint}")

    folds = _assign_folds(episodes, labelled)
    mean, scale = labels.mean(), labels.std() or 1.0
    standardized = _predict_rewards(episodes, labelled, (labels - mean) / scale, folds)
    predicted = (mean + scale * standardized).clip(labels.min(), labels.max())
    held_out = predicted[labelled][np.arange(len(labels)), folds]
    explained = 1 - np.mean(np.square(held_out - labels)) / scale**2
    accuracy = f"explains {max(explained, 0):.1%} of the variance of held-out rewards"
    if explained < _MIN_EXPLAINED:
        raise UserError(f"Only {summary}, and a model cannot predict them: it {accuracy}. {hint}")
    if standardized[~labelled].var(axis=1).mean() > 1 - _MIN_EXPLAINED:
        raise UserError(
            f"Only {summary}, and the others are so unlike them that the models disagree. {hint}"
        )
    return replace(
        episodes,
        rewards=np.where(labelled, episodes.rewards, predicted.mean(axis=1)).astype(np.float32),
        notes=(
            *episodes.notes,
            f"{summary}. The others were predicted by a model that {accuracy}.",
        ),
    )


def _assign_folds(episodes: Episodes, labelled: np.ndarray) -> np.ndarray:
    """Returns folds [L], by episode if there are enough, since adjacent steps are correlated."""
    episode_indices = np.repeat(np.arange(len(episodes)), episodes.lengths)[labelled]
    episode_indices = np.unique(episode_indices, return_inverse=True)[1]
    if episode_indices.max() + 1 >= _MEMBER_COUNT:
        return episode_indices % _MEMBER_COUNT
    return np.arange(len(episode_indices)) * _MEMBER_COUNT // len(episode_indices)


def _predict_rewards(
    episodes: Episodes, labelled: np.ndarray, targets: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Returns each member's predictions [N, members], given the labeled steps' `targets` [L]."""
    devices.configure_jax()
    inputs, change_size = _build_inputs(episodes)
    # Few labeled steps lack a next observation, so some more are shown without theirs.
    masked = np.flatnonzero(np.random.default_rng(0).random(len(targets)) < 0.2)
    indices = np.r_[np.arange(len(targets)), masked]
    rows = {"inputs": inputs[labelled][indices], "targets": targets[indices]}
    rows["inputs"][len(targets) :, -change_size:] = 0
    weights = folds[indices, None] != np.arange(_MEMBER_COUNT)
    members = _create_regression(compute_update_count(len(targets), 5000)).fit(
        rows, weights.astype(np.float32)
    )
    apply = jax.jit(lambda rows: [_NETWORK.apply(member, rows) for member in members])
    return np.vstack(
        [np.hstack(apply(inputs[chunk])) for chunk in split_into_chunks(*inputs.shape)]
    )


@functools.cache
def _create_regression(updates: int) -> Regression:
    def loss(params: Params, rows: Rows) -> Array:
        predicted = jax.numpy.asarray(_NETWORK.apply(params["network"], rows["inputs"]))
        return (predicted[:, 0] - rows["targets"]) ** 2

    return Regression("rewards", _NETWORK, loss, updates)


def _build_inputs(episodes: Episodes) -> tuple[np.ndarray, int]:
    """Returns inputs [N, I], and how many of the last columns depend on the next observation."""
    mean, scale = statistics.compute_observation_moments(episodes)
    next_observations, is_known = get_next_observations(episodes)
    observations, actions = episodes.observations, episodes.actions
    change = (next_observations - observations.astype(np.float32)) * is_known[:, None]
    ends = np.zeros(episodes.steps, bool)
    ends[episodes.last_indices] = episodes.terminated
    levels = [np.unique(column) for column in actions.T]
    columns = [
        (observations - mean) / scale,
        (actions - actions.mean(axis=0, dtype=float)) / _compute_scale(actions),
        *(a[:, None] == v for a, v in zip(actions.T, levels, strict=True) if len(v) <= _MAX_LEVELS),
        ends[:, None],
        change / _compute_scale(change),
        is_known[:, None],
    ]
    return np.concatenate(columns, axis=1, dtype=np.float32), observations.shape[1] + 1


def _compute_scale(values: np.ndarray) -> np.ndarray:
    return np.where(np.ptp(values, axis=0) > 0, values.std(axis=0, dtype=float), 1)
