"""A training job: one config, one or more seeds, each with its own run directory."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from dt_jax.algorithms.setup import budgets, factory
from dt_jax.checkpoints import storage
from dt_jax.checkpoints.run_directory import (
    RunDirectory,
    check_directory_unused,
    list_seed_directories,
)
from dt_jax.common.agent import Agent
from dt_jax.common.errors import UserError
from dt_jax.config.overrides import override_settings, to_tree_with_derived
from dt_jax.config.settings import Settings
from dt_jax.envs.env_spec import MakeEnv, resolve_env_argument
from dt_jax.envs.jax_env import JaxEnvironment
from dt_jax.inference import saved_run
from dt_jax.inference.saved_run import SavedRun
from dt_jax.jobs import device_plan, initial_state, inputs, resume, warm_start
from dt_jax.jobs.initial_buffer import create_replay_buffer
from dt_jax.jobs.summary import suggest_estimate, write_result
from dt_jax.rollout.runner import RolloutRunner
from dt_jax.runtime import console, devices, distributed
from dt_jax.tools.dynamics import learned_env
from dt_jax.tools.ingest.reward_functions import Reward
from dt_jax.training import loop, reference_scores
from dt_jax.training.evaluation import Evaluator
from dt_jax.training.metrics_logger import Callback
from dt_jax.training.metrics_writer import MetricsWriter
from dt_jax.training.progress import RunProgress
from dt_jax.training.trainer import Run

Workdir = str | os.PathLike[str]


def log_on_leader(message: str) -> None:
    if distributed.is_leader():
        console.log_info(message)


class Job:
    """All user input is validated before any directory is created or changed."""

    plan: loop.TrainingPlan
    runs: list[Run]

    def __init__(
        self,
        settings: Settings,
        workdir: Workdir | None,
        seeds: Sequence[int | str] | None = None,
        data: Any = None,
        reward: Reward | None = None,
        env: MakeEnv | JaxEnvironment | None = None,
        callback: Callback | None = None,
    ) -> None:
        self._start_time = time.monotonic()
        devices.configure_jax()
        distributed.check_distributed_initialized()
        if not (callback is None or callable(callback)):
            raise UserError(f"callback must be a function of one row, not {callback!r}.")
        self._callback, self._has_seed_list = callback, seeds is not None
        env_keys, make_env = ({}, None) if env is None else resolve_env_argument(env)
        self._settings, episodes = inputs.complete_settings(
            override_settings(settings, env_keys), data, reward, log_on_leader
        )
        self._requested_settings = self._settings  # before any value is derived
        self._seeds = [settings.seed] if seeds is None else parse_seeds(seeds)
        self._directories = [self._get_directory(workdir, seed) for seed in self._seeds]
        self._directories[0].check_writable()
        is_resuming = all(
            storage.list_checkpoints(directory.checkpoints) for directory in self._directories
        )
        first_settings = self._get_settings(self._seeds[0])
        self._inputs = inputs.load_inputs(
            first_settings,
            episodes,
            reward,
            make_env,
            log_on_leader,
            self._directories[0] if is_resuming else None,
        )
        self._sources: dict[int, SavedRun] = {}  # the run of `init_from` for each seed
        if first := self._inputs.pretrained:
            self._sources = dict.fromkeys(self._seeds, first)
            for seed in self._seeds[1:] if list_seed_directories(settings.init_from) else ():
                self._sources[seed] = source = warm_start.open_source(self._get_settings(seed))
                warm_start.check_same_normalizer(self._get_settings(seed), source, first)

    def _get_directory(self, workdir: Workdir | None, seed: int) -> RunDirectory:
        if not workdir:
            return RunDirectory(resume.get_default_directory(self._get_settings(seed)))
        return RunDirectory(f"{os.fspath(workdir)}/seed{seed}" if self._has_seed_list else workdir)

    def _get_settings(self, seed: int) -> Settings:
        return dataclasses.replace(self._settings, seed=seed)

    @contextlib.contextmanager
    def open(self, *, profile: bool = False) -> Iterator["Job"]:
        """Locks the directories and builds the runs. On exit, it waits for pending saves."""
        with contextlib.ExitStack() as stack:
            self._lock_directories(stack)
            with distributed.propagate_errors():
                saved_runs = [saved_run.find_run(directory) for directory in self._directories]
            distributed.check_same_checkpoints([run.number if run else 0 for run in saved_runs])
            self._resolve_settings(saved_runs)
            settings, normalizer, task = self._settings, self._inputs.normalizer, self._inputs.task
            agent, phases = factory.build_phases(
                settings, normalizer, task.longest_episode, task.horizon
            )
            for directory, saved in zip(self._directories, saved_runs, strict=True):
                if saved:
                    resume.check_budgets(directory, saved, settings.online, phases)
            distributed.synchronize_hosts()  # none may write before all have read

            profile_directory = self._directories[0] if profile else None
            self.plan = device_plan.create_plan(
                settings, phases, task.episodes, normalizer, profile_directory
            )
            inputs.log_inputs(settings, self._inputs, phases, log_on_leader)
            self._env_spec = task.env_spec
            if task.dynamics_data is not None:
                log_on_leader("Learning a dynamics model from the data.")
                with devices.use_full_precision():
                    steps = task.horizon * budgets.count_segments_per_episode(task.episodes, phases)
                    self._env_spec = learned_env.learn_env_spec(task.dynamics_data, steps)
            self.runs = [
                self._create_run(agent, seed, directory, saved, stack)
                for seed, directory, saved in zip(
                    self._seeds, self._directories, saved_runs, strict=True
                )
            ]
            del saved_runs, saved
            yield self

    def _lock_directories(self, stack: contextlib.ExitStack) -> None:
        with distributed.propagate_errors():
            for directory in self._directories if distributed.is_leader() else ():
                stack.enter_context(directory.acquire_lock())
        if not distributed.is_shared_directory(self._directories[0].path):
            raise UserError(
                f"The hosts do not all see the same {self._directories[0].name}. Give --workdir a "
                "directory on a file system that they share, or in a bucket."
            )

    def _resolve_settings(self, saved_runs: Sequence[SavedRun | None]) -> None:
        """Restores or derives the settings, and rejects a directory that holds another run."""
        if resumed := next(filter(None, saved_runs), None):
            self._settings = resume.restore_derived_settings(self._settings, resumed)
            self._inputs = resume.restore_inputs(self._settings, self._inputs, resumed)
        else:
            self._settings = inputs.derive_settings(self._settings, self._inputs)
        self._settings = budgets.resolve_budgets(self._settings, self._inputs.task.episodes)
        if self._inputs.task.dynamics_data is not None:
            self._settings = budgets.with_min_parallel_episodes(
                self._settings, self._inputs.task.horizon
            )
        for seed, directory, saved in zip(self._seeds, self._directories, saved_runs, strict=True):
            if saved:
                resume.check_same_run(directory, saved, self._get_settings(seed), self._inputs.task)
            else:
                check_directory_unused(directory)

    def finish(self) -> list[dict[str, Any]]:
        """Writes and returns each run's result, once its last checkpoint is safe."""
        results = []
        for directory, run in zip(self._directories, self.runs, strict=True):
            run.save(wait=True)
            settings = self._get_settings(run.seed)
            results.append(write_result(settings, self._inputs.task, self.plan, run, directory))
        if results[0]["final"]:
            log_on_leader(results[0]["note"])
        hint = suggest_estimate(self._settings, self._inputs.task, self._directories)
        if hint and results[0]["updates"]:
            log_on_leader(hint)
        return results

    def _create_run(
        self,
        agent: Agent,
        seed: int,
        directory: RunDirectory,
        saved: SavedRun | None,
        stack: contextlib.ExitStack,
    ) -> Run:
        settings, job_inputs, replicate = (
            self._get_settings(seed),
            self._inputs,
            self.plan.replicas.replicate,
        )

        def log_message(message: str) -> None:
            log_on_leader(f"[seed {seed}] {message}" if len(self._seeds) > 1 else message)

        history = saved.history if saved else RunProgress()
        if saved:
            log_message(f"Resuming {directory.name} from update {history.updates:,}.")
        source = self._sources.get(seed)
        if saved:
            state = initial_state.restore_state(agent, saved, directory)
        else:
            state = initial_state.create_state(agent, settings, source, log_on_leader)
        saver = storage.CheckpointSaver(
            directory.checkpoints,
            saved.number if saved else None,
            settings.compute.keep_checkpoints,
        )
        stack.callback(saver.close)

        metrics_writer = None
        if distributed.is_leader():
            saver.quarantine_corrupt(log_message)
            metrics_writer = stack.enter_context(
                contextlib.closing(MetricsWriter(directory, history.metric_rows))
            )
            directory.write_json(
                "config.json",
                to_tree_with_derived(self._requested_settings, self._with_derived_values(settings)),
            )
            if not history.has_finished(self.plan.phases):
                (directory.path / "result.json").unlink(missing_ok=True)

        runner, evaluator, buffer = None, None, None
        if self._env_spec is not None:
            runner = RolloutRunner(self._env_spec, job_inputs.normalizer, log_message)
            if count := settings.eval.episodes:
                references = reference_scores.get_references(settings, job_inputs.task.data)
                evaluator = Evaluator(runner, count, seed, job_inputs.target_return, references)
            if settings.online.env_steps:
                runner = dataclasses.replace(runner, keeps_images=True)
                buffer = create_replay_buffer(
                    settings, job_inputs, self.plan, self._env_spec.horizon, saved
                )
        description = saved_run.describe_run(
            settings, job_inputs.task, job_inputs.normalizer, job_inputs.target_return
        )
        description["pretraining"] = source and source.provenance
        if saved:  # resuming must not change which of its policies a directory serves
            description["deploys_the_better"] = saved.checkpoint.record["deploys_the_better"]
            description["pretraining"] = saved.checkpoint.record.get("pretraining")
        return Run(
            is_dirty=not saved or saved.target_return != job_inputs.target_return,
            seed=seed,
            state=replicate(state),
            replicas=self.plan.replicas,
            normalizer=job_inputs.normalizer,
            history=history,
            buffer=buffer,
            runner=runner,
            evaluator=evaluator,
            saver=saver,
            save_pretrained=functools.partial(storage.save_once, directory.pretrained.checkpoints),
            metrics_writer=metrics_writer,
            description=description,
            log_message=log_message,
            start_time=self._start_time,
            target_return=job_inputs.target_return,
            callback=self._get_callback(seed),
            returns=replicate(saved.checkpoint.arrays.get("returns")) if saved else None,
        )

    def _get_callback(self, seed: int) -> Callback | None:
        if (callback := self._callback) and self._has_seed_list:
            return lambda row: callback(row | {"seed": seed})
        return self._callback

    def _with_derived_values(self, settings: Settings) -> Settings:
        """Returns `settings` with the derived reward scale and target return."""
        scale, target = float(self._inputs.normalizer.reward_scale), self._inputs.target_return
        return dataclasses.replace(
            settings,
            data=dataclasses.replace(settings.data, reward_scale=scale),
            eval=dataclasses.replace(settings.eval, target_return=target),
        )


def parse_seeds(seeds: Sequence[int | str]) -> list[int]:
    values = [override_settings(Settings(), {"seed": seed}).seed for seed in seeds]
    if not 0 < len(set(values)) == len(values):
        raise UserError(f"seeds must be one or more different numbers, not {list(seeds)}.")
    return values
