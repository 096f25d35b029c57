"""Warns if the logged actions are a function of the observation, so that none was explored."""

from collections.abc import Iterator

import numpy as np

from dt_jax.common.flatten import list_column_labels
from dt_jax.common.formatting import escape_as_line, format_number
from dt_jax.data import discrete_actions
from dt_jax.data.episodes import Episodes

_MIN_STEPS, _MAX_STEPS, _MAX_COLUMNS, _MAX_ACTIONS = 400, 12_000, 64, 32
_FEATURES, _DEPTH, _LEAF = 256, 8, 4
# Below these fractions of the variance and of the steps, the residual may be fitting error.
_MIN_VARIANCE, _MIN_ERROR_RATE = 0.01, 0.02


def list_warnings(episodes: Episodes) -> Iterator[str]:
    """Yields a warning for each action column that hardly varies given the observation."""
    size, is_wide = episodes.actions.shape[1], episodes.observations.shape[1] > _MAX_COLUMNS
    if episodes.steps < _MIN_STEPS or is_wide or size > _MAX_ACTIONS:
        return
    rows = np.arange(0, episodes.steps, -(-episodes.steps // _MAX_STEPS))
    observations = episodes.observations[rows].astype(float)
    observations = (observations - observations.mean(axis=0)) / (observations.std(axis=0) + 1e-30)
    # Neighboring steps are alike, so contiguous blocks are held out.
    is_held_out = np.arange(len(rows)) * 20 // len(rows) % 4 == 0
    action_space, names = (
        discrete_actions.infer_action_space([episodes]),
        list_column_labels(episodes.schema.action_fields or (("action", size),), size),
    )
    for column, actions in enumerate(episodes.actions[rows].T.astype(float)):
        if not np.ptp(actions[is_held_out]):
            continue
        if len(action_space.column_levels[column]):
            targets = 1.0 * (actions[:, None] == np.unique(actions))
            misses = (
                predictions.argmax(1) != targets[is_held_out].argmax(1)
                for predictions in _fit_predictors(observations, targets, is_held_out)
            )
            residual = min(predictions.mean() for predictions in misses)
            is_fixed = residual < min(_MIN_ERROR_RATE, (1 - targets.mean(axis=0).max()) / 5)
            reason = f"the observation determines it in {1 - residual:.1%} of the steps"
            hint = "take another choice at random in about one step of ten"
        else:
            errors = (
                predictions[:, 0] - actions[is_held_out]
                for predictions in _fit_predictors(observations, actions[:, None], is_held_out)
            )
            residual = min(map(_compute_trimmed_mse, errors)) / actions.var()
            is_fixed = residual < _MIN_VARIANCE
            reason = f"the observation explains {1 - residual:.1%} of its variance"
            hint = f"add random changes of about {format_number(np.ptp(actions) / 10, 2)} to it"
        if is_fixed:
            yield (
                f"{escape_as_line(names[column])} hardly varies in the same state: {reason}. "
                f"These logs cannot show what else would work. Where it is safe, {hint}."
            )


def _compute_trimmed_mse(errors: np.ndarray) -> float:
    """Returns the mean square without the largest errors, which a misplaced threshold causes."""
    squares = np.sort(np.square(errors))
    return float(squares[: int((1 - _MIN_ERROR_RATE) * len(squares))].mean())


def _fit_predictors(
    observations: np.ndarray, targets: np.ndarray, is_held_out: np.ndarray
) -> Iterator[np.ndarray]:
    """Yields predictions of the held-out `targets` [N, T], by ridge regression and by a tree."""
    rng, size = np.random.default_rng(0), observations.shape[1]
    hidden = np.maximum(
        observations @ rng.normal(0, size**-0.5, (size, _FEATURES)) + rng.normal(size=_FEATURES), 0
    )
    design, fits = np.column_stack([np.ones(len(observations)), observations, hidden]), []
    for features in (design[:, : size + 1], design):
        training = features[~is_held_out]
        gram = training.T @ training + 1e-3 * np.eye(training.shape[1])
        fits.append(features @ np.linalg.solve(gram, training.T @ targets[~is_held_out]))
    yield fits[-1][is_held_out]
    inputs = np.column_stack([observations, *(fit[:, :4] for fit in fits)])
    yield _predict_with_tree(
        inputs[~is_held_out], targets[~is_held_out], inputs[is_held_out], _DEPTH
    )


def _predict_with_tree(
    inputs: np.ndarray, targets: np.ndarray, queries: np.ndarray, depth: int
) -> np.ndarray:
    """Fits a regression tree to `inputs` [N, I] and `targets` [N, T], and predicts `queries` [Q,
    I].
    """
    predicted, count = np.tile(targets.mean(axis=0), (len(queries), 1)), len(inputs)
    if not (depth and len(queries) and count >= 2 * _LEAF and np.ptp(targets, axis=0).any()):
        return predicted
    best, centred, left = (0.0, 0, 0.0), targets - predicted[0], np.arange(1, count)
    for column, values in enumerate(inputs.T):
        order = np.argsort(values)
        gains = np.square(centred[order].cumsum(axis=0)[:-1]).sum(axis=1) / (left * (count - left))
        gains *= np.diff(values[order]) > 1e-9
        best = max(best, (gains.max(), column, values[order[gains.argmax() :][:2]].mean()))
    gain, column, threshold = best
    for sign in (1, -1) if gain else ():
        is_input, is_query = (
            (rows[:, column] > threshold) == (sign > 0) for rows in (inputs, queries)
        )
        predicted[is_query] = _predict_with_tree(
            inputs[is_input], targets[is_input], queries[is_query], depth - 1
        )
    return predicted
