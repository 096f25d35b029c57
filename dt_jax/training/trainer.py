"""One seed's mutable training state. The loop decides when it is updated, evaluated and saved."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from dt_jax.checkpoints.storage import Checkpoint, CheckpointSaver
from dt_jax.common.agent import Phase, TrainState
from dt_jax.common.errors import RunError
from dt_jax.common.normalization import Normalizer
from dt_jax.common.rng import hash_name
from dt_jax.common.types import Metrics, Params
from dt_jax.data.episodes import get_arrays
from dt_jax.data.replay_buffer import ReplayBuffer
from dt_jax.rollout.runner import RolloutRunner
from dt_jax.runtime import devices
from dt_jax.training import schedule
from dt_jax.training.evaluation import Evaluator, describe_evaluation
from dt_jax.training.metrics_logger import Callback, MetricsLogger, Row
from dt_jax.training.metrics_writer import MetricsWriter
from dt_jax.training.offline_data import OfflineData
from dt_jax.training.progress import RunProgress
from dt_jax.training.schedule import PhaseCounters
from dt_jax.training.train_step import UpdatePosition

_EVALUATION_METRICS = (
    "return_mean",
    "return_std",
    "return_standard_error",
    "normalized_score",
    "length_mean",
    "success_rate",
)


@dataclass(kw_only=True)
class Run:
    seed: int
    state: TrainState  # on the devices
    replicas: devices.Replicas
    normalizer: Normalizer
    history: RunProgress
    buffer: ReplayBuffer | None = None
    runner: RolloutRunner | None = None
    evaluator: Evaluator | None = None
    saver: CheckpointSaver | None = None  # None for a fit that is never resumed
    save_pretrained: Callable[[int, Checkpoint], None] | None = None
    metrics_writer: MetricsWriter | None = None  # None in all processes but the leader
    # Stored in every checkpoint, to rebuild the agent from.
    description: dict[str, Any] = dataclasses.field(default_factory=dict)
    log_message: Callable[[str], None] = lambda _: None
    start_time: float = 0.0  # on the monotonic clock
    target_return: float | None = None
    callback: Callback | None = None
    returns: Array | None = None  # [N] on the devices, once a phase has relabeled the data's
    is_dirty: bool = True  # whether the last checkpoint is out of date
    is_stopped: bool = False  # as all processes have agreed
    consecutive_failures: int = 0  # of collected episodes

    def __post_init__(self) -> None:
        self.logger = MetricsLogger(lambda: self.seconds, self.metrics_writer, self.callback)
        self._resumed_from = copy.deepcopy(self.history)

    @property
    def params(self) -> Params:
        return devices.get_local_copy(self.state.params)

    @property
    def seconds(self) -> float:
        return self._resumed_from.seconds + time.monotonic() - self.start_time

    @property
    def has_progressed(self) -> bool:
        """Whether this process has made an update or an environment step."""
        current, initial = self.history, self._resumed_from
        return (current.updates, current.env_steps) != (initial.updates, initial.env_steps)

    def get_counters(self, phase: Phase) -> PhaseCounters:
        return self.history.tallies.setdefault(phase.name, PhaseCounters())

    def count_due_updates(self, phase: Phase) -> int:
        return schedule.count_due_updates(phase, self.get_counters(phase), self.history.env_steps)

    def needs_episodes(self, phase: Phase) -> bool:
        """Updates come first, so each round is collected by a policy trained on the previous."""
        is_needed = schedule.needs_episodes(phase, self.get_counters(phase), self.history.env_steps)
        return is_needed and not self.count_due_updates(phase)

    def has_work(self, phase: Phase) -> bool:
        is_pending = bool(self.count_due_updates(phase)) or self.needs_episodes(phase)
        return is_pending and not self.is_stopped

    def get_position(self, phase: Phase) -> UpdatePosition:
        update = np.uint32(self.get_counters(phase).updates)
        return UpdatePosition(np.uint32(self.seed), hash_name(phase.name), update)

    def record_updates(self, phase: Phase, state: TrainState, metrics: Metrics) -> None:
        """Stores the state and queues the metrics that a block of updates returned."""
        self.state, self.is_dirty = state, True
        self.get_counters(phase).updates += len(metrics["loss"])
        self.logger.add_block(self._create_row(phase), metrics)

    def log_metrics(self, phase: Phase, metrics: Row) -> None:
        self.logger.write_row(self._create_row(phase) | metrics)

    def _create_row(self, phase: Phase) -> Row:
        history = self.history
        return {"step": history.updates, "env_steps": history.env_steps, "phase": phase.name}

    def prepare_phase(self, phase: Phase, data: OfflineData | None) -> None:
        """Runs the phase's `begin` and `relabel` once, since their inputs change in training."""
        if self.get_counters(phase).is_prepared or not (phase.begin or phase.relabel):
            return
        if phase.begin:
            self.transform_params(phase.begin)
        if phase.relabel:
            assert data is not None
            params, returns = devices.to_host((self.state.params, self.returns))
            stack = phase.objective.window.stack
            returns = data.relabel_returns(phase.relabel, params, stack, returns)
            self.returns = self.replicas.replicate(returns)
        self.get_counters(phase).is_prepared = self.is_dirty = True

    def transform_params(self, transform: Callable[[Params], Params]) -> None:
        # Copies on the host keep two groups from sharing a buffer, which could not be donated.
        params = jax.tree.map(np.array, transform(devices.to_host(self.state.params)))
        self.state = self.state._replace(params=self.replicas.replicate(params))

    def evaluate(self, phase: Phase) -> None:
        """Evaluates the phase's policy, unless it has been evaluated with these parameters."""
        previous, step = self.history.scores.get(phase.name), self.history.updates
        if self.evaluator is None or not phase.is_scored:
            return
        if previous and self.evaluator.is_duplicate(previous, step):
            return
        self.logger.flush()
        if self.evaluator.runner.select_backend(self.evaluator.episodes) == "gymnasium":
            self.save(wait=True)  # a user's environment may raise, hang or crash the process
        with self.save_on_failure():
            result = self.evaluator(phase.policy, self.params, step)
        self.history.scores[phase.name] = result
        self.history.scored_updates, self.history.scored_env_steps = step, self.history.env_steps
        self.is_dirty = True
        metrics = {f"eval/{name}": result[name] for name in _EVALUATION_METRICS if name in result}
        self.log_metrics(phase, metrics)
        online = f", {self.history.env_steps:,} online steps" if phase.collection else ""
        self.log_message(f"{phase.name}, {step:,} updates{online}: {describe_evaluation(result)}")

    def save(self, *, wait: bool = False) -> None:
        self.logger.flush()
        if self.saver is None:
            return
        if self.is_dirty:
            self.is_dirty = False
            self.history.saves += 1
            self.history.seconds = self.seconds
            self.history.metric_rows = self.metrics_writer.flush() if self.metrics_writer else 0
            self.saver.save(self.history.saves, self._create_checkpoint())
        if wait:
            self.saver.wait()

    @contextlib.contextmanager
    def save_on_failure(self) -> Iterator[None]:
        try:
            yield
        except RunError:
            if jax.process_count() == 1:  # a save needs every host, and the others may continue
                self.save()
            raise

    def save_pretrained_checkpoint(self) -> None:
        """Saves the state before the first online step, in a run directory of its own."""
        if self.save_pretrained and not self.history.env_steps:
            self.save(wait=True)
            self.save_pretrained(self.history.saves, self._create_checkpoint(with_buffer=False))

    def _create_checkpoint(self, *, with_buffer: bool = True) -> Checkpoint:
        arrays = devices.to_host(self.state)._asdict()
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(arrays["params"])):
            raise RunError(f"The weights are not finite after update {self.history.updates}.")
        arrays["scaling"] = self.normalizer.to_arrays()
        if self.buffer and with_buffer:
            arrays["buffer"] = get_arrays(self.buffer.get_episodes())
        if self.returns is not None:
            arrays["returns"] = devices.to_host(self.returns)
        return Checkpoint(arrays, self.description | {"history": dataclasses.asdict(self.history)})
