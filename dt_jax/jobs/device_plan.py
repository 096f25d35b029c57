"""How a job is laid out on the hardware: devices, micro-batches and block lengths."""

import dataclasses
import math

import jax

from dt_jax.algorithms import registry
from dt_jax.algorithms.setup import factory
from dt_jax.checkpoints.run_directory import RunDirectory
from dt_jax.common.agent import Phase
from dt_jax.common.batch import WindowSpec
from dt_jax.common.errors import UserError
from dt_jax.common.normalization import Normalizer
from dt_jax.config.settings import ComputeConfig, ModelConfig, OnlineConfig, Settings
from dt_jax.data import bootstrap_values
from dt_jax.data.disk_format import load_into_memory
from dt_jax.data.episodes import Episodes, select_top_percent
from dt_jax.data.memory_limit import get_memory_limit
from dt_jax.runtime import devices
from dt_jax.runtime.devices import Replicas
from dt_jax.training.loop import PhaseLayout, TrainingPlan
from dt_jax.training.offline_data import OfflineData
from dt_jax.training.train_step import Batching

# A CPU micro-batch has about this many activations a layer, so that they stay in the core's cache.
_CPU_ACTIVATIONS = 122_880
_CPU_FRAMES = 32  # likewise, for the image encoder
_CPU_IMAGE_BYTES = 1e8
_FLOPS_PER_PIXEL = 8000  # of the image encoder, forward and backward
# A block is a second or so of work: long enough to hide its dispatch, short enough to interrupt.
_BLOCK_FLOPS = {"cpu": 3e11, "accelerator": 2e14}
_MAX_BLOCK_UPDATES = 100
_BLOCK_BYTES = 3e8  # of the observations in one block's windows
_STEP_BYTES = 64  # at least, for a sampled step's other fields, its indices and its keys
_MLP_ACTIVATION_BYTES = 512  # at least, for one row in a method with no transformer
_HISTORY_IN_MEMORY = "With a data.memory other than 0, the data cannot stay on disk"


def create_plan(
    settings: Settings,
    phases: tuple[Phase, ...],
    episodes: Episodes | None,
    normalizer: Normalizer,
    profile_folder: RunDirectory | None = None,
) -> TrainingPlan:
    compute, batch = settings.compute, settings.optimizer.batch_size
    if compute.parallelism == "pmap" and jax.process_count() > 1:
        raise UserError("Several hosts need compute.parallelism=shard_map.")
    if compute.kernels == "fused":
        _check_fused_kernels(settings)
    replicas, data = Replicas(tuple(jax.devices()), compute.parallelism), None
    if episodes is not None and any(map(reads_offline_data, phases)):
        if normalizer.history_features.steps:
            episodes = load_into_memory(episodes, _HISTORY_IN_MEMORY)
        episodes = select_training_episodes(settings, episodes, normalizer)
        if registry.get_method(settings.method).offline == "reward-free":
            episodes = dataclasses.replace(episodes, rewards=None)  # so that none can be read
        data = OfflineData(
            episodes, normalizer, replicas, on_host=_stays_on_host(compute, episodes)
        )

    pixels, row_bytes = _get_row_sizes(normalizer)
    layouts = {}
    for phase in phases:
        workload = settings.transformer, batch, phase.objective.window, pixels
        batching = Batching(batch, compute.micro_batch_size or _choose_micro_batch_size(*workload))
        layouts[phase.name] = PhaseLayout(batching, _choose_block_length(*workload, row_bytes))
    return TrainingPlan(
        phases,
        data,
        replicas,
        layouts,
        settings.eval.every_updates,
        settings.eval.every_env_steps,
        compute.save_every_seconds,
        profile_folder,
        settings.optimizer.average_rate,
    )


def select_training_episodes(
    settings: Settings, episodes: Episodes, normalizer: Normalizer
) -> Episodes:
    """Applies `data.top_percent`."""
    if settings.data.top_percent == 100 or episodes.rewards is None:
        return episodes
    scores = bootstrap_values.compute_advantages(episodes, normalizer)
    return select_top_percent(episodes, settings.data.top_percent, scores)


def check_update_fits(
    settings: Settings, phases: tuple[Phase, ...], normalizer: Normalizer
) -> None:
    """Rejects a batch or a context for which a lower bound on an update's memory is too large."""
    model, batch = settings.transformer, settings.optimizer.batch_size
    limit, rows = _get_device_memory(), math.ceil(batch / jax.device_count())
    if limit is None:  # a CPU's devices share the host's memory
        limit, rows = get_memory_limit(), math.ceil(batch / jax.process_count())
    pixels, row_bytes = _get_row_sizes(normalizer)
    for spec in (phase.objective.window for phase in phases):
        step_bytes = _count_observations(spec) * row_bytes + spec.steps * _STEP_BYTES
        micro_size = settings.compute.micro_batch_size or _choose_micro_batch_size(
            model, batch, spec, pixels
        )
        activation_bytes = _MLP_ACTIVATION_BYTES
        if model:  # in bfloat16, with two tokens a step
            tokens = 2 * model.context
            activation_bytes = 2 * model.layers * tokens * (model.heads * tokens + 8 * model.width)
        required = rows * step_bytes + min(micro_size, rows) * activation_bytes
        if required > limit:
            context = f" and model.context={model.context}" if model else ""
            raise UserError(
                f"With optimizer.batch_size={batch}{context}, an update needs at least "
                f"{required / 1e9:,.0f} GB, and {limit / 1e9:,.0f} GB are available. Lower them, "
                "or set compute.micro_batch_size."
            )


def _get_device_memory() -> float | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def _get_row_sizes(normalizer: Normalizer) -> tuple[int, int]:
    """Returns the number of pixels, and of bytes, in one stored observation."""
    space = normalizer.observation_space
    return space.size * space.has_images, normalizer.input_size * (1 if space.image_shape else 4)


def _count_observations(spec: WindowSpec) -> int:
    return (spec.steps + spec.future_length) * (1 + spec.transitions) * spec.stack


def _check_fused_kernels(settings: Settings) -> None:
    spec = factory.build_transformer_spec(settings)
    if not (devices.is_hopper_gpu() and spec and spec.fused_kernels):
        raise UserError(
            "compute.kernels='fused' requires an H100 or an H200, and a bfloat16 transformer with "
            "model.width 128, 256 or 512, heads of width 64 or 128, and a model.context of at most "
            f"20 that is a multiple of 4. This run has {jax.devices()[0].device_kind!r} and "
            f"{settings.transformer}. Set compute.kernels='auto' to use plain XLA where needed."
        )


def reads_offline_data(phase: Phase) -> bool:
    return phase.relabel is not None or (phase.collection is None and phase.updates > 0)


def compute_buffer_limits(
    online: OnlineConfig, horizon: int, initial_episodes: Episodes | None
) -> tuple[int, int]:
    """Returns the buffer's capacity, in episodes and in steps."""
    # No more rows than the budget can fill, with room for the rounds that overshoot it.
    max_steps = online.env_steps + (10 + online.parallel_episodes) * horizon
    max_steps += initial_episodes.steps if initial_episodes else 0
    rows = min(online.buffer_steps, online.buffer_episodes * horizon, max_steps)
    return min(online.buffer_episodes, rows), rows


def load_buffer_candidates(
    on_disk: Episodes, online: OnlineConfig, normalizer: Normalizer
) -> Episodes:
    """Loads the best episodes into memory, more than the buffer can hold."""
    if normalizer.history_features.steps:
        return load_into_memory(on_disk, _HISTORY_IN_MEMORY)
    percent = 200 * online.buffer_steps / on_disk.steps
    best = select_top_percent(
        on_disk, percent, bootstrap_values.compute_advantages(on_disk, normalizer)
    )
    return load_into_memory(best, "online.buffer_steps asks for too much of the data")


def _stays_on_host(compute: ComputeConfig, episodes: Episodes) -> bool:
    if compute.data_on != "auto":
        return compute.data_on == "host"
    limit = _get_device_memory()
    # A CPU's devices would each hold one more copy, in the same memory.
    available_bytes = limit / 2 if limit else _CPU_IMAGE_BYTES if episodes.has_images else math.inf
    return (
        math.prod(episodes.observations.shape) * (1 if episodes.image_shape else 4)
        > available_bytes
    )


def _choose_micro_batch_size(
    transformer: ModelConfig | None, batch: int, spec: WindowSpec, pixels: int
) -> int:
    if not devices.has_accelerator() and pixels:
        return max(_CPU_FRAMES // spec.steps, 1)
    if devices.has_accelerator() or transformer is None:
        return batch
    return max(_CPU_ACTIVATIONS // (3 * transformer.context * transformer.width), 8)


def _choose_block_length(
    transformer: ModelConfig | None, batch: int, spec: WindowSpec, pixels: int, row_bytes: int
) -> int:
    flops = batch * spec.steps * pixels * _FLOPS_PER_PIXEL
    if transformer:
        flops += (
            6 * batch * 3 * transformer.context * 12 * transformer.layers * transformer.width**2
        )
    allowance = _BLOCK_FLOPS["accelerator" if devices.has_accelerator() else "cpu"]
    max_updates = min(
        allowance / max(flops, 1), _BLOCK_BYTES / (batch * _count_observations(spec) * row_bytes)
    )
    return min(max(int(max_updates), 1), _MAX_BLOCK_UPDATES)
