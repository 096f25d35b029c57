"""Samples windows from a `DeviceDataset`, inside the compiled train step."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from dt_jax.common.batch import Window, WindowSpec, shift_stack
from dt_jax.common.rng import Noise
from dt_jax.data.device_dataset import DeviceDataset, EpisodeIndex


def _sample_positions(index: EpisodeIndex, spec: WindowSpec, noise: Noise) -> Array:
    """Samples [2, B] int32: for each row, an episode by its weight and a step uniformly."""
    bits = noise.fold("window").bits(2)
    quantile = jnp.minimum(bits[:, 0], np.uint32(2**32 - 2))
    episode = jnp.searchsorted(index.thresholds, quantile, "right", method="scan_unrolled")
    length = index.lengths[episode].astype(np.uint32)
    last_step = length - 1 if spec.ends_with_episode else bits[:, 1] % length
    return jnp.stack([episode, last_step.astype(np.int32)])


def sample_windows(dataset: DeviceDataset, spec: WindowSpec, noise: Noise) -> Window:
    """Samples a window for each row of `noise`."""
    episode, last_step = _sample_positions(dataset.episode_index, spec, noise)
    window = gather_windows(dataset, spec, episode, last_step)
    if spec.hindsight:
        later = gather_windows(
            dataset,
            WindowSpec(1, transitions=True),
            *_sample_goal_positions(dataset.episode_index, spec, noise, episode, last_step),
        ).next_observations
        assert later is not None
        window = window._replace(later_observations=later.repeat(spec.steps, axis=1))
    return window


def get_sampled_rows(index: EpisodeIndex, spec: WindowSpec, noise: Noise) -> Array:
    """Returns the dataset rows [B, R] that `sample_windows` would read, with duplicates."""
    episode, last_step = _sample_positions(index, spec, noise)
    first_offset = 2 - spec.steps - spec.stack - spec.previous_actions
    offsets = jnp.arange(first_offset, spec.future_length + spec.transitions + 1)
    positions = [(episode, last_step[:, None] + offsets)]
    if spec.hindsight:
        episode, step = _sample_goal_positions(index, spec, noise, episode, last_step)
        positions.append((episode, step[:, None] + jnp.arange(2)))
    return jnp.hstack(
        [
            index.starts[e, None] + steps.clip(0, index.lengths[e, None] - 1)
            for e, steps in positions
        ]
    )


def _sample_goal_positions(
    index: EpisodeIndex, spec: WindowSpec, noise: Noise, episode: Array, last_step: Array
) -> tuple[Array, Array]:
    """Samples the episodes [B] and steps [B] whose next observations are the hindsight goals."""
    steps_left = index.lengths[episode] - last_step
    ahead = (noise.fold("hindsight").bits() % steps_left.astype(np.uint32)).astype(np.int32)
    if not (spec.near_goal_fraction or spec.random_goal_fraction):
        return episode, last_step + ahead
    selector, power = noise.fold("goal").uniform(2).T
    near = jnp.minimum(((steps_left + 1) ** power).astype(np.int32), steps_left) - 1
    same_episode = episode, last_step + jnp.where(selector < spec.near_goal_fraction, near, ahead)
    random_position = _sample_positions(index, spec, noise.fold("stray"))
    episode, step = jnp.where(
        selector > 1 - spec.random_goal_fraction, random_position, jnp.stack(same_episode)
    )
    return episode, step


def gather_windows(
    dataset: DeviceDataset, spec: WindowSpec, episode: Array, last_step: Array
) -> Window:
    """Returns the windows that end at `last_step` [B] of `episode` [B], as a rollout sees them."""
    steps, index, shard_rows = dataset
    start, length = index.starts[episode][:, None], index.lengths[episode][:, None]
    if shard_rows is not None:  # a window's rows are contiguous in the shard too
        shard_index = jnp.searchsorted(shard_rows, start[:, 0] + last_step, method="scan_unrolled")
        start = (shard_index - last_step)[:, None]

    def gather_field(field: Array, timesteps: Array) -> Array:
        is_valid = (timesteps >= 0) & (timesteps < length)
        values = field.at[(start + timesteps) % len(field)].get(mode="promise_in_bounds")
        return jnp.where(is_valid.reshape(is_valid.shape + (1,) * (field.ndim - 1)), values, 0)

    def gather_stacks(timesteps: Array) -> Array:
        if spec.stack == 1:
            return gather_field(steps.observations, timesteps)
        recent = timesteps[..., None] + jnp.arange(1 - spec.stack, 1)
        frames = gather_field(steps.observations, recent.reshape(len(recent), -1))
        return frames.reshape(*timesteps.shape, -1)

    def gather_masks(masks: Array | None, timesteps: Array) -> Array | None:
        is_padding = (timesteps < 0) | (timesteps >= length)
        return (
            None if masks is None else (gather_field(masks, timesteps) > 0) | is_padding[..., None]
        )

    def gather_window(timesteps: Array) -> Window:
        mask = (timesteps >= 0) & (timesteps < length)
        window = Window(
            gather_stacks(timesteps),
            gather_field(steps.actions, timesteps),
            gather_field(steps.returns, timesteps),
            jnp.where(mask, timesteps, 0),
            mask,
            allowed=gather_masks(steps.allowed, timesteps),
        )
        if spec.previous_actions:
            previous = gather_field(steps.actions, timesteps - 1)
            previous = jnp.where(timesteps[..., None] > 0, previous, jnp.nan)
            window = window._replace(previous_actions=previous)
        if not spec.transitions:
            return window
        is_final = timesteps == length - 1
        final = index.final_observations[episode][:, None]
        newest = jnp.where(
            is_final[..., None], final, gather_field(steps.observations, timesteps + 1)
        )
        return window._replace(
            rewards=gather_field(steps.rewards, timesteps),
            next_observations=shift_stack(window.observations, newest),
            terminals=is_final & index.terminated[episode][:, None],
            next_allowed=gather_masks(steps.next_allowed, timesteps),
        )

    window = gather_window(last_step[:, None] + jnp.arange(1 - spec.steps, 1))
    if not spec.future:
        return window
    ahead = jnp.arange(1, spec.future_length + 1)
    return window._replace(future=gather_window(last_step[:, None] + ahead))
