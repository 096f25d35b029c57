"""A new model and its batches, for a training loop of the user's own."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dt_jax.algorithms.setup import budgets, factory
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.algorithms.wrappers.one_hot import OneHotEncoding
from dt_jax.checkpoints.storage import Checkpoint
from dt_jax.common.batch import Window, WindowSpec
from dt_jax.common.errors import UserError
from dt_jax.common.rng import Noise
from dt_jax.data.device_dataset import DeviceDataset, build_episode_index, normalize_steps
from dt_jax.data.disk_format import load_into_memory
from dt_jax.data.episodes import Episodes
from dt_jax.data.sampler import sample_windows
from dt_jax.inference.model import Model, build_module
from dt_jax.inference.saved_run import SavedRun, describe_run
from dt_jax.jobs import initial_state, inputs
from dt_jax.jobs.device_plan import select_training_episodes
from dt_jax.runtime import console, devices
from dt_jax.tools.ingest.alignment import align_to_schema
from dt_jax.tools.ingest.load import clip_outliers_if_named, read_source
from dt_jax.training.progress import RunProgress


def create_model(config: Any, dataset: Any = None) -> Model:
    """Returns the model that `train` would begin with: its initial parameters and normalizer.

    Args:
        config: As for `train`.
        dataset: Anything that `load_dataset` takes, in place of `data.source`.

    Returns:
        The model, which computes in float32.

    Raises:
        UserError: If the config or the data is invalid.
    """
    devices.configure_jax()
    log_message = console.log_warning
    settings, episodes = inputs.complete_settings(read_config(config), dataset, None, log_message)
    loaded = inputs.load_inputs(settings, episodes, None, None, log_message)
    task, normalizer = loaded.task, loaded.normalizer
    settings = budgets.resolve_budgets(inputs.derive_settings(settings, loaded), task.episodes)
    agent = factory.build_agent(settings, normalizer, task.longest_episode)
    state = initial_state.create_state(agent, settings, loaded.pretrained, log_message)
    record = describe_run(settings, task, normalizer, loaded.target_return)
    record["history"] = dataclasses.asdict(RunProgress())
    arrays = {"params": state.params, "scaling": normalizer.to_arrays()}
    return Model.from_run(SavedRun(0, Checkpoint(arrays, record)))


def iterate_batches(
    model: Model, dataset: Any, batch_size: int | None = None, seed: int = 0
) -> Iterator[Window]:
    """Samples normalized windows endlessly, with the sampler of the method's first phase.

    Args:
        model: The model whose normalizer and context length to use.
        dataset: Anything that `load_dataset` takes. Named columns are matched to the model's.
        batch_size: The windows in a batch. The default is `optimizer.batch_size`.
        seed: Determines the sequence of batches.

    Returns:
        An iterator of batches, on the default device.

    Raises:
        UserError: If `dataset` does not fit the model or the memory, or `batch_size` is below 1.
    """
    run, normalizer = model.to_run(), model.normalizer
    batch_size = run.settings.optimizer.batch_size if batch_size is None else batch_size
    if batch_size < 1:
        raise UserError(f"batch_size must be 1 or more, not {batch_size}.")
    episodes = dataset if isinstance(dataset, Episodes) else read_source(dataset, run.settings.data)
    episodes = load_into_memory(episodes, "iterate_batches needs all the data in memory")
    sizes = normalizer.observation_space.size, len(normalizer.action_space.low)
    episodes = align_to_schema("the model", run.fields, run.schema, sizes, episodes, "dataset")
    episodes = clip_outliers_if_named(
        dataclasses.replace(episodes, labelled=None), run.settings.data
    )
    episodes = select_training_episodes(run.settings, episodes, normalizer)
    spec = run.phases[0].objective.window
    index = build_episode_index(episodes, normalizer, spec.weighting, transitions=spec.transitions)
    on_device = jax.device_put(DeviceDataset(normalize_steps(episodes, normalizer), index))
    key, encoding = jax.random.key(seed), build_module(run)[1]
    return (
        _sample_batch(on_device, key, np.uint32(step), spec, batch_size, encoding)
        for step in itertools.count()
    )


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _sample_batch(
    dataset: DeviceDataset,
    key: Array,
    step: Array,
    spec: WindowSpec,
    batch_size: int,
    encoding: OneHotEncoding | None,
) -> Window:
    noise = Noise.from_key(jax.random.fold_in(key, step), jnp.arange(batch_size))
    window = sample_windows(dataset, spec, noise)
    return encoding(window) if encoding else window
