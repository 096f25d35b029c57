"""A finished or paused run, opened from its directory alone."""

import dataclasses
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dt_jax.algorithms import registry
from dt_jax.algorithms.base import Method
from dt_jax.algorithms.setup import action_space, factory
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.algorithms.setup.task_spec import Task
from dt_jax.checkpoints import migrations, storage
from dt_jax.checkpoints.run_directory import RunDirectory, check_directory_unused
from dt_jax.checkpoints.storage import Checkpoint
from dt_jax.common.agent import Phase, Policy, TrainState
from dt_jax.common.errors import UserError
from dt_jax.common.flatten import Fields
from dt_jax.common.normalization import Normalizer
from dt_jax.common.schema import Schema
from dt_jax.config.overrides import override_settings, to_tree
from dt_jax.config.settings import Settings
from dt_jax.runtime import console, devices
from dt_jax.training.progress import RunProgress


@dataclass(frozen=True)
class SavedRun:
    number: int
    checkpoint: Checkpoint

    @cached_property
    def settings(self) -> Settings:
        return read_config(self.checkpoint.record["config"])

    def with_settings(self, settings: Settings) -> "SavedRun":
        """Returns this checkpoint under other settings, which its parameters must fit."""
        record = self.checkpoint.record | {"config": to_tree(settings)}
        return SavedRun(self.number, self.checkpoint._replace(record=record))

    @property
    def method(self) -> Method[Any]:
        return registry.get_method(self.settings.method)

    @property
    def history(self) -> RunProgress:
        return RunProgress.from_json(self.checkpoint.record["history"])

    @cached_property
    def normalizer(self) -> Normalizer:
        return Normalizer.from_arrays(self.checkpoint.arrays["scaling"])

    @property
    def state(self) -> TrainState:
        arrays = self.checkpoint.arrays
        return TrainState(arrays["params"], arrays.get("optimizers", {}))

    @property
    def target_return(self) -> float | None:
        return self.checkpoint.record["target_return"]

    @cached_property
    def fields(self) -> Fields:
        return tuple((name, size) for name, size in self.checkpoint.record["observation_fields"])

    @cached_property
    def schema(self) -> Schema:
        return Schema.from_json(self.checkpoint.record["schema"])

    @property
    def action_shape(self) -> tuple[int, ...]:
        return tuple(self.checkpoint.record["action_shape"])

    @property
    def provenance(self) -> dict[str, Any]:
        """How the parameters were trained, for a run that starts from them to record."""
        record, history = self.checkpoint.record, self.history
        return {
            "config": to_tree(self.settings),
            "data_fingerprint": record["data"] and record["data"]["fingerprint"],
            "updates": history.updates,
            "env_steps": history.env_steps,
            "pretraining": record.get("pretraining"),
        }

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        longest, settings = self.checkpoint.record["longest_episode"], self.settings
        agent = factory.build_agent(settings, self.normalizer, longest)
        return agent.phases(factory.create_budget(settings.offline, settings.online, longest))

    @property
    def policy(self) -> Policy:
        """The policy of the last phase that has made an update."""
        return self.history.get_deployed_phase(self.phases).policy


def describe_run(
    settings: Settings, task: Task, normalizer: Normalizer, target: float | None
) -> dict[str, Any]:
    """Returns what each checkpoint records beside its progress, to rebuild the policy from."""
    space = normalizer.action_space
    shape = () if space.is_scalar else space.low.shape
    return {
        "config": to_tree(settings),
        "method_origin": registry.get_origin(settings.method),
        "deploys_the_better": True,
        "data": task.data,
        "target_return": target,
        "longest_episode": task.longest_episode,
        "observation_fields": [list(field) for field in task.fields],
        "schema": dataclasses.asdict(action_space.derive_schema(task, space)),
        "action_shape": list(task.env_spec.action_shape if task.env_spec else shape),
    }


def find_run(directory: RunDirectory) -> SavedRun | None:
    directory.check_name()
    if not (latest := storage.load_latest(directory.checkpoints, console.log_warning)):
        return None
    run = SavedRun(latest[0], migrations.upgrade_checkpoint(latest[1]))
    record = run.checkpoint.record
    if (name := record["config"]["method"]) not in registry.list_methods():
        origin = record["method_origin"]
        raise UserError(
            f"{directory.name} was trained with the method {name!r}, which is not installed. "
            "Install its package, or import the file that registers "
            f"it{f' ({origin})' if origin else ''}: in Python before this call, or with "
            "--import=FILE.py on the command line."
        )
    if directory.is_on_hub:  # Gymnasium would import the MODULE of an id such as MODULE:NAME
        env_id = run.settings.env.id.rpartition(":")[2]
        return run.with_settings(override_settings(run.settings, {"env.id": env_id}))
    return run


def open_run(workdir: str | os.PathLike[str]) -> SavedRun:
    devices.configure_jax()
    directory = RunDirectory(workdir)
    if run := find_run(directory):
        return run
    reason = "holds no checkpoint" if directory.path.exists() else "does not exist"
    raise UserError(f"The run directory {directory.name} {reason}.")


def save_new_run(workdir: str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    """Writes `checkpoint` and its config to `workdir`, which must hold no run."""
    directory = RunDirectory(workdir)
    with directory.acquire_lock():
        if storage.list_checkpoints(directory.checkpoints):
            raise UserError(f"{directory.name} already holds a run. Choose another directory.")
        check_directory_unused(directory)
        storage.save_once(directory.checkpoints, 1, checkpoint)
        directory.write_json("config.json", checkpoint.record["config"])
