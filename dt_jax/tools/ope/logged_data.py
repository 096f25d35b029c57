"""The data that a run is evaluated on, aligned to its policy's columns and categories."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.common.formatting import quote_path
from dt_jax.config.overrides import override_settings
from dt_jax.config.settings import DataConfig, Settings
from dt_jax.data.episodes import Episodes, compute_fingerprint, select_episodes
from dt_jax.inference.saved_run import SavedRun
from dt_jax.tools.ingest import alignment, reward_functions
from dt_jax.tools.ingest.load import clip_outliers_if_named, read_as_logged
from dt_jax.tools.ingest.sources import PREFIXES

_LONGEST_EPISODE = 25_000


class DatasetCache:
    """Reads each source once, however many runs learned from it."""

    def __init__(self, source: Any, changes: Mapping[str, Any]) -> None:
        self._source, self._changes = source, changes
        self._read: dict[DataConfig, tuple[str, Episodes]] = {}  # each with its fingerprint as read

    def load_without_run(self) -> Episodes:
        if self._source is None:
            raise UserError(
                "A rule with no run beside it needs logs. Give them with --data=SOURCE."
            )
        episodes = self._load_episodes(override_settings(Settings(), self._changes).data)
        if episodes.has_images:
            raise UserError("The logs hold images, which the dynamics model does not support.")
        return episodes

    def load_for_run(self, run: SavedRun, name: str) -> Episodes:
        data = override_settings(run.settings, self._changes).data
        if self._source is None and (not data.source or data.source.startswith("arrays:")):
            raise UserError(f"{name} has no file in data.source. Give one with --data=SOURCE.")
        _check_supported(run, name)
        episodes, label = self._load_episodes(data), self._get_label(data)
        learnt_from = run.checkpoint.record["data"]
        is_fixed = Path(label).expanduser().is_absolute() or label.partition(":")[0] in PREFIXES
        is_chosen = self._source is not None or self._changes or not learnt_from
        fingerprint = self._read[self._get_cache_key(data)][0]
        if not (is_fixed or is_chosen or fingerprint == learnt_from["fingerprint"]):
            raise UserError(
                f"From this directory, {label} is not the data that {name} was trained on. To "
                f"estimate on it all the same, add --data={quote_path(label)}."
            )
        if data.reward and data.reward == run.settings.data.reward:
            reward_functions.check_input_order(learnt_from, episodes)
        return _align_to_run(run, name, episodes, label)

    def _get_label(self, data: DataConfig) -> str:
        source = data.source if self._source is None else self._source
        return os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"

    def _load_episodes(self, data: DataConfig) -> Episodes:
        source = data.source if self._source is None else self._source
        label, reading = self._get_label(data), data
        if isinstance(source, Episodes) and source.rewards is not None:  # which are as meant
            reading = replace(
                data, reward="", split_every=None if source.are_segments else data.split_every
            )
        key = self._get_cache_key(data)
        if key not in self._read:
            if "data.reward" not in self._changes:
                reward_functions.check_is_trusted(reading.reward)
            episodes = read_as_logged(source, reading)
            self._read[key] = (
                compute_fingerprint(episodes),
                clip_outliers_if_named(_select_labeled_episodes(episodes), data),
            )
        episodes = self._read[key][1]
        if episodes.rewards is None:
            raise UserError(f"{label} has no rewards, so there is no return to estimate.")
        if (longest := episodes.lengths.max()) > _LONGEST_EPISODE:
            raise UserError(
                f"{label} has an episode of {longest:,} steps, and at most "
                f"{_LONGEST_EPISODE:,} can be simulated. If it is a stream, cut it with "
                "--config.data.split_every=N, in training too."
            )
        return episodes

    def _get_cache_key(self, data: DataConfig) -> DataConfig:
        """Without the keys that only training reads."""
        return replace(data, source=self._get_label(data), memory=0, top_percent=100.0)


def _select_labeled_episodes(episodes: Episodes) -> Episodes:
    """An interval that rested on learned rewards would leave out their errors."""
    if episodes.labelled is None:
        return episodes
    if not (is_whole := np.logical_and.reduceat(episodes.labelled, episodes.starts)).any():
        raise UserError("No episode has rewards for all its steps, so there is no return to go by.")
    return replace(select_episodes(episodes, is_whole), labelled=None)


def _check_supported(run: SavedRun, name: str) -> None:
    if run.normalizer.observation_space.has_images:
        raise UserError(f"{name} sees images, which the dynamics model does not support.")
    if run.normalizer.goal.is_required:
        raise UserError(f"{name} has no data.desired_goal, so there is no one task to estimate.")


def _align_to_run(run: SavedRun, name: str, episodes: Episodes, label: str) -> Episodes:
    sizes = run.normalizer.observation_space.size, len(run.normalizer.action_space.low)
    episodes = alignment.align_to_schema(
        f"the policy in {name}", run.fields, run.schema, sizes, episodes, label
    )
    mask_size = run.normalizer.action_space.mask_size
    if episodes.allowed is None and run.normalizer.masked is not None:
        raise UserError(f"{name} was trained with action masks, and {label} has none.")
    if episodes.allowed is not None and episodes.allowed.shape[1] != mask_size:
        raise UserError(
            f"{label} has {episodes.allowed.shape[1]} action mask entries per step, and the "
            f"policy in {name} has {mask_size} discrete actions."
        )
    return episodes


def check_baseline_fits(run: SavedRun, name: str, episodes: Episodes) -> None:
    """A baseline is simulated in the candidate's dynamics model, whose columns it must share."""
    _check_supported(run, name)
    aligned = _align_to_run(run, name, episodes, "The candidate's data")
    if compute_fingerprint(aligned) != compute_fingerprint(episodes):
        raise UserError(
            f"The baseline {name} has another column order or other categories than the candidate. "
            "Train the candidate with init_from set to it, or estimate the two side by side."
        )
