"""Summarizes a dataset, and warns of what would hurt training."""

from typing import Any

import numpy as np

from dt_jax.config.overrides import override_settings
from dt_jax.config.settings import Settings
from dt_jax.data import discrete_actions, segments, statistics
from dt_jax.data.episodes import Episodes, compute_fingerprint, compute_min_max
from dt_jax.data.memmap import get_example_actions
from dt_jax.tools.ingest.load import clip_outliers_if_named, open_source
from dt_jax.tools.ingest.validation import action_coverage

_BINS = 10


def inspect_dataset(dataset: Any, *, target_return: float | None = None) -> dict[str, Any]:
    """Summarizes a dataset, as `dt-jax inspect --json` does.

    Args:
        dataset: The result of `load_dataset`, or a source that needs none of its options.
        target_return: A return to warn of, if it is far outside the data's.

    Returns:
        The totals, the ranges, the fingerprint and the `warnings`.

    Raises:
        UserError: If `dataset` cannot be loaded.
    """
    settings = override_settings(Settings(), {"eval.target_return": target_return})
    return summarize_dataset(open_source(dataset, settings.data), settings)


def summarize_dataset(episodes: Episodes, settings: Settings) -> dict[str, Any]:
    returns, discrete_values = segments.select_full_length(episodes).returns, None
    if not discrete_actions.is_ordinal(episodes):
        discrete_values = discrete_actions.infer_discrete_actions(
            get_example_actions(episodes.actions)
        )
    summary: dict[str, Any] = {"episodes": len(episodes), "steps": episodes.steps}
    for name, values in (("return", returns), ("length", episodes.lengths)):
        for measure in ("mean", "min", "max"):
            summary[f"{name}_{measure}"] = (
                None if values is None else getattr(values, measure)().item()
            )
    for name, values in (("observation", episodes.observations), ("action", episodes.actions)):
        summary[f"{name}_size"] = values.shape[1]
        if name == "observation" and episodes.image_shape:  # one range for all the pixels
            values = compute_min_max(episodes.in_memory_sample.observations.reshape(-1, 1))
        summary[f"{name}_min"], summary[f"{name}_max"] = (
            values.min(0).tolist(),
            values.max(0).tolist(),
        )
    as_trained = clip_outliers_if_named(episodes, settings.data)
    if not episodes.image_shape:
        mean, scale = statistics.compute_observation_moments(as_trained)
        summary |= {"observation_mean": mean.tolist(), "observation_scale": scale.tolist()}
    return summary | {
        "terminated_episodes": int(episodes.terminated.sum()),
        "return_histogram": None if returns is None else _compute_histogram(returns),
        "observation_fields": dict(episodes.fields),
        "image_shape": list(episodes.image_shape) or None,
        "action_choices": None if discrete_values is None else discrete_values.tolist(),
        "observation_categories": dict(episodes.schema.categories),
        "action_categories": {
            p.name: p.categories for p in episodes.schema.action_parts if p.categories
        },
        "fingerprint": compute_fingerprint(episodes),
        "warnings": [
            *statistics.list_warnings(as_trained, settings.eval.target_return),
            *action_coverage.list_warnings(as_trained.in_memory_sample),
        ],
    }


def _compute_histogram(returns: np.ndarray) -> dict[str, list[float]]:
    bins = 1 if np.allclose(returns, returns[0], rtol=1e-9, atol=0) else _BINS
    counts, edges = np.histogram(returns, np.linspace(returns.min(), returns.max(), bins + 1))
    return {"counts": counts.tolist(), "edges": edges.tolist()}
