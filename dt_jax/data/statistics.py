"""Dataset statistics: normalization constants, scales and data-quality warnings."""

import numpy as np

from dt_jax.common.flatten import list_column_fields, list_column_labels
from dt_jax.common.formatting import format_names, format_number
from dt_jax.common.images import get_pixel_mask
from dt_jax.data import segments
from dt_jax.data.episodes import Episodes, compute_min_max
from dt_jax.data.memmap import compute_sums_and_squares
from dt_jax.data.outliers import describe_outliers

_SAMPLED_STEPS, _SAMPLED_COLUMNS = 20_000, 256


def estimate_chunk_length(episodes: Episodes, max_length: int) -> int:
    """Returns the number of steps, from 1 to `max_length`, over which acting open-loop is valid.

    Within it, an observation column moves by under half its standard deviation on average, and the
    last action is still correlated with the first.
    """
    first = np.arange(0, episodes.steps, max(episodes.steps // _SAMPLED_STEPS, 1))
    remaining = np.repeat(episodes.starts + episodes.lengths, episodes.lengths)[first] - first
    observations = episodes.observations[
        :, :: max(episodes.observations.shape[1] // _SAMPLED_COLUMNS, 1)
    ]

    def compute_change(values: np.ndarray, steps: int) -> float:
        """The root mean square, in deviations, and on average over the columns that vary."""
        rows, std = first[remaining > steps], values[first].std(axis=0, dtype=float)
        if not (len(rows) and std.any()):
            return np.inf
        squares = np.square(values[rows + steps].astype(float) - values[rows]).mean(axis=0)
        return float(np.mean(np.sqrt(squares[std > 0]) / std[std > 0]))

    for steps in range(2, max_length + 1):
        # Unrelated actions differ by 1.41 deviations, and those with a correlation of 0.28 by 1.2.
        if (
            compute_change(observations, steps) > 0.5
            or compute_change(episodes.actions, steps - 1) > 1.2
        ):
            return steps - 1
    return max_length


def has_sparse_rewards(episodes: Episodes) -> bool:
    """Whether at least 90% of the steps have the same reward."""
    rewards = episodes.rewards
    return rewards is not None and bool(np.mean(rewards == np.median(rewards)) >= 0.9)


def compute_observation_moments(episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the float64 mean and divisor [O]. A constant column has the divisor 1."""
    observations = episodes.observations
    if episodes.image_shape:  # the encoder scales pixels itself
        return np.zeros(observations.shape[1]), np.ones(observations.shape[1])
    sums, squares = map(
        np.ascontiguousarray, compute_sums_and_squares(observations, episodes.lengths)
    )
    mean, lengths = sums.sum(axis=0) / episodes.steps, episodes.lengths[:, None]
    between = lengths * np.square(sums / lengths - mean)
    std = np.sqrt((squares + between).sum(axis=0) / episodes.steps)
    is_constant = std <= np.finfo(observations.dtype).eps * np.abs(mean) / 4
    is_constant |= np.equal(*compute_min_max(observations))
    texts = dict(episodes.schema.categories)
    for column, name in enumerate(list_column_fields(episodes.fields)):
        if name in texts:  # its own deviation would make a rare category a huge number
            std[column] = 0.5
    pixels = get_pixel_mask(episodes.fields, episodes.schema.images, len(mean))
    # The papers' 1e-6 would swamp a column in tiny units.
    std = np.where(is_constant | pixels, 1.0, np.where(std < 1e-3, std, std + 1e-6))
    return np.where(pixels, 0, mean), std


def find_best_return(returns: np.ndarray) -> float:
    """Returns the maximum, or the runner-up if their gap exceeds three times the others' range."""
    *rest, best = np.sort(returns)
    if len(rest) >= 5 and 0 < 3 * (rest[-1] - rest[0]) < best - rest[-1]:
        return float(rest[-1])
    return float(best)


def compute_reward_scale(episodes: Episodes) -> float:
    """Returns a divisor that brings a typical high return to about 3, as 1000 does on D4RL."""
    assert episodes.returns is not None
    sizes = np.abs(episodes.returns[episodes.returns != 0])
    return float(np.quantile(sizes, 0.9, method="lower")) / 3 if len(sizes) else 1.0


def compute_value_scale(episodes: Episodes, horizon: int) -> float:
    """Returns a divisor that makes the best and worst returns differ by 1 per step."""
    assert episodes.returns is not None
    return float(np.ptp(episodes.returns)) / horizon or 1.0


def list_warnings(episodes: Episodes, target: float | None = None) -> list[str]:
    """Returns the reader's repairs, and the properties of `episodes` that limit any policy."""
    hint = "That sets the column's scale. To clip it, add --config.data.mend=outliers."
    messages = [*episodes.warnings, *(f"{text} {hint}" for text in describe_outliers(episodes))]
    returns = segments.select_full_length(episodes).returns
    for role, values, fields in (
        ("Observation", episodes.observations, episodes.fields),
        ("Action", episodes.actions, episodes.schema.action_fields),
    )[episodes.has_images :]:  # a constant pixel is normal
        names, span = (
            np.array(list_column_labels(fields, values.shape[1])),
            np.ptp(compute_min_max(values), axis=0),
        )
        if (span == 0).any():
            messages.append(
                f"{role} columns are constant: {format_names(names[span == 0].tolist())}."
            )
        if (is_coarse := (span > 0) & (span < 32 * np.abs(np.spacing(values[0])))).any():
            messages.append(
                f"{role} columns vary so little beside their size that {values.dtype} has rounded "
                f"most of it away: {format_names(names[is_coarse].tolist())}. Record them in "
                "float64, or without their offset."
            )
    if returns is None:
        return [
            *messages,
            "There are no rewards, so only cloning, goals and reward-free pretraining will work.",
        ]
    low, high = returns.min(), returns.max()
    if low == high:
        messages.append("All returns are alike, so a target return will make no difference.")
    if find_best_return(returns) < high:
        messages.append(
            f"One return, {format_number(high, 5)}, is far above the rest. It is not the default "
            "target."
        )
    margin = (high - low or abs(high)) / 2
    if target is not None and not low - margin <= target <= high + margin:
        messages.append(
            f"The target return {format_number(target, 5)} is far outside the data's, "
            f"{format_number(low, 5)} to {format_number(high, 5)}."
        )
    return messages
