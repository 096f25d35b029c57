"""Fits a small network to rows of a table, in the loop that trains every policy."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dt_jax.common.agent import Objective, Phase, Policy, TrainState
from dt_jax.common.batch import Window, WindowSpec
from dt_jax.common.normalization import Normalizer
from dt_jax.common.rng import Noise
from dt_jax.common.spaces import ActionSpace
from dt_jax.common.types import ArrayLike, Metrics, Params
from dt_jax.data.episodes import Episodes
from dt_jax.models.layers import Hidden, Linear
from dt_jax.optimizers.optimizer import Optimizer
from dt_jax.optimizers.packing import compute_moving_average
from dt_jax.runtime import devices
from dt_jax.runtime.devices import Replicas
from dt_jax.runtime.signals import Interrupted
from dt_jax.training import fit_cache, loop
from dt_jax.training.offline_data import OfflineData
from dt_jax.training.progress import RunProgress
from dt_jax.training.train_step import Batching
from dt_jax.training.trainer import Run

Rows = Mapping[str, ArrayLike]  # each [N] or [N, C]
Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # of one row of each array
_BATCH, _BLOCK = 128, 100


class RegressionNetwork(nn.Module):
    """An MLP from [..., I] to [..., outputs], with smooth activations."""

    outputs: int
    layers: int = 3
    width: int = 96

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        return Linear(self.outputs)(
            Hidden(self.width, activation=nn.silu, layers=self.layers)(inputs)
        )


def compute_update_count(row_count: int, max_updates: int) -> int:
    """Returns the number of updates in about 50 epochs, clipped to [1000, max_updates].

    More epochs overfit small datasets.
    """
    return int(np.clip(50 * row_count // _BATCH // _BLOCK * _BLOCK, 1000, max_updates))


@dataclass(eq=False)
class Regression:
    """Minimizes `loss(params, rows)`, which gives a value for each row [B].

    `params["network"]` is trained, and `params["target"]` follows it at `target_rate`.
    """

    title: str
    network: RegressionNetwork
    loss: Callable[[Params, Rows], Array]
    updates: int
    target_rate: float = 0.0
    weight_decay: float = 0.02

    def __post_init__(self) -> None:
        self._optimizer = Optimizer(
            5e-3,
            weight_decay=self.weight_decay,
            clip_norm=1.0,
            warmup_updates=_BLOCK,
            decay_updates=self.updates,
            decay_floor=0.005,
            weight_decay_on="kernels",
        )
        self._objectives: dict[tuple, Objective] = {}  # so that a second fit compiles nothing

    def fit(self, rows: Rows, weights: np.ndarray, first_seed: int = 0) -> list[Params]:
        """Fits a network on `rows["inputs"]` for each column of `weights` [N, members]."""
        rows = {**rows, "weights": weights}
        shapes = tuple((name, np.shape(values)[1:]) for name, values in rows.items())
        table = np.column_stack([np.asarray(values, np.float32) for values in rows.values()])
        description = (
            self.title,
            self.network,
            self._optimizer,
            self.target_rate,
            shapes,
            first_seed,
        )
        train = functools.partial(self._train, rows, shapes, table, first_seed)
        return fit_cache.load_or_fit(repr(description), table, train)

    def _train(
        self, rows: Rows, shapes: Shapes, table: np.ndarray, first_seed: int
    ) -> list[Params]:
        objective = self._objectives.setdefault(shapes, self._build_objective(shapes))
        phase = Phase(self.title, objective, Policy(lambda _, window, __: window, 1), self.updates)

        # The rows are stored as the observations of one long episode.
        count, size = table.shape
        episodes = Episodes(table, table[:, :1], None, np.array([count]), np.array([True]))
        normalizer = Normalizer.create_identity(size, ActionSpace.continuous(1))
        replicas = Replicas(tuple(jax.local_devices()[:1]))
        data = OfflineData(episodes, normalizer, replicas, on_host=False)
        layout = loop.PhaseLayout(Batching(_BATCH, _BATCH), _BLOCK)
        plan = loop.TrainingPlan((phase,), data, replicas, {phase.name: layout}, 0, 0, np.inf)
        runs = [
            Run(
                seed=seed,
                state=replicas.replicate(self._init_state(seed, member, rows)),
                replicas=replicas,
                normalizer=normalizer,
                history=RunProgress(),
            )
            for seed, member in enumerate(
                np.eye(rows["weights"].shape[1], dtype=np.float32), first_seed
            )
        ]
        try:
            for _ in loop.run_phases(plan, runs):
                pass
        except Interrupted:  # whose message would speak of a save
            raise KeyboardInterrupt from None
        return [devices.to_host(run.state.params)["network"] for run in runs]

    def _init_state(self, seed: int, member: np.ndarray, rows: Rows) -> TrainState:
        network = jax.device_get(self.network.init(jax.random.key(seed), rows["inputs"][:1]))
        params = {"network": network, "member": member}
        if self.target_rate:
            params["target"] = jax.tree.map(np.array, network)
        return TrainState(params, {"network": self._optimizer.init({"network": network})})

    def _build_objective(self, shapes: Shapes) -> Objective:
        edges = np.cumsum([np.prod(shape, dtype=int) for _, shape in shapes])

        def loss(params: Params, window: Window, _: Noise) -> tuple[Array, Metrics]:
            columns = jnp.split(window.observations[:, 0], edges[:-1], axis=1)
            rows = {
                name: values if shape else values[:, 0]
                for (name, shape), values in zip(shapes, columns, strict=True)
            }
            return (self.loss(params, rows) * (rows["weights"] @ params["member"]))[:, None], {}

        def update(state: TrainState, gradients: Params) -> TrainState:
            state = self._optimizer.step(state, "network", gradients)
            if not self.target_rate:
                return state
            moved = compute_moving_average(
                state.params["network"], state.params["target"], self.target_rate
            )
            return state._replace(params=state.params | {"target": moved})

        return Objective(WindowSpec(1), loss, update, ("network",))
