"""d3rlpy's methods, each through its own `update`."""

from typing import Any

import d3rlpy
import numpy as np

from experiments.benchmark.peers.shared import (
    ACTION,
    BATCH,
    CONTEXT,
    DEVICE,
    GPU,
    HORIZON,
    OBSERVATION,
    WIDTH,
    Task,
)


def _dataset() -> Any:
    rng, steps = np.random.default_rng(0), 100 * HORIZON
    return d3rlpy.dataset.MDPDataset(
        rng.standard_normal((steps, OBSERVATION), np.float32),
        rng.random((steps, ACTION), np.float32),
        rng.random(steps, np.float32),
        np.arange(steps) % HORIZON == HORIZON - 1,
    )


def dt_update() -> Task:
    dataset = _dataset()
    algorithm = d3rlpy.algos.DecisionTransformerConfig(
        encoder_factory=d3rlpy.models.VectorEncoderFactory([WIDTH], exclude_last_activation=True),
        optim_factory=d3rlpy.optimizers.AdamWFactory(weight_decay=1e-4, clip_grad_norm=0.25),
        compile_graph=GPU,
    ).create(device=f"{DEVICE}:0")
    algorithm.build_with_dataset(dataset)
    return lambda: algorithm.update(dataset.sample_trajectory_batch(BATCH, CONTEXT))


def atari_update() -> Task:
    """Its defaults for the discrete DT are the paper's model; the rest is set to match it."""
    rng, steps, context = np.random.default_rng(0), 20 * HORIZON, 30
    dataset = d3rlpy.dataset.MDPDataset(
        rng.integers(256, size=(steps, 1, 84, 84), dtype=np.uint8),
        rng.integers(4, size=steps),
        rng.random(steps, np.float32),
        np.arange(steps) % HORIZON == HORIZON - 1,
        transition_picker=d3rlpy.dataset.FrameStackTransitionPicker(4),
        trajectory_slicer=d3rlpy.dataset.FrameStackTrajectorySlicer(4),
    )
    algorithm = d3rlpy.algos.DiscreteDecisionTransformerConfig(
        context_size=context,
        max_timestep=27_000,
        encoder_factory=d3rlpy.models.PixelEncoderFactory(
            feature_size=WIDTH, exclude_last_activation=True
        ),
        optim_factory=d3rlpy.optimizers.GPTAdamWFactory(
            betas=(0.9, 0.95), weight_decay=0.1, clip_grad_norm=1.0
        ),
        observation_scaler=d3rlpy.preprocessing.PixelObservationScaler(),
        compile_graph=GPU,
    ).create(device=f"{DEVICE}:0")
    algorithm.create_impl((4, 84, 84), 4)
    return lambda: algorithm.update(dataset.sample_trajectory_batch(2 * BATCH, context))


def baseline_update(method: str, *, samples: bool) -> Task:
    """Its defaults for IQL and TD3+BC are the papers' sizes. CQL has a fixed penalty, as ours."""
    algos, deep = d3rlpy.algos, d3rlpy.models.VectorEncoderFactory([256] * 3)
    config = {
        "iql": algos.IQLConfig(compile_graph=GPU),
        "td3_bc": algos.TD3PlusBCConfig(compile_graph=GPU),
        "cql": algos.CQLConfig(
            actor_encoder_factory=deep,
            critic_encoder_factory=deep,
            alpha_learning_rate=0.0,
            compile_graph=GPU,
        ),
    }[method]
    dataset, algorithm = _dataset(), config.create(device=f"{DEVICE}:0")
    algorithm.build_with_dataset(dataset)
    batch = dataset.sample_transition_batch(config.batch_size)
    return lambda: algorithm.update(
        dataset.sample_transition_batch(config.batch_size) if samples else batch
    )
