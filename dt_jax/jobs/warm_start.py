"""`init_from`: warm-starts a run from another run's parameters."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from dt_jax.algorithms import registry
from dt_jax.algorithms.setup.action_space import derive_schema
from dt_jax.algorithms.setup.task_spec import Task
from dt_jax.checkpoints.run_directory import list_seed_directories
from dt_jax.checkpoints.structure import restore_structure
from dt_jax.common import flatten
from dt_jax.common.agent import TrainState
from dt_jax.common.errors import UserError
from dt_jax.common.normalization import DataSupport, Normalizer
from dt_jax.common.schema import Schema, find_category
from dt_jax.common.spaces import ActionSpace
from dt_jax.config.overrides import override_settings, to_flat_dict
from dt_jax.config.settings import LIMIT_KEYS, DataConfig, Settings
from dt_jax.data import discrete_actions
from dt_jax.data.episodes import Episodes
from dt_jax.envs.env_spec import LEARNED_ENV_ID
from dt_jax.inference.saved_run import SavedRun, open_run
from dt_jax.tools.ingest.alignment import align_to_schema, match_categories, match_columns
from dt_jax.tools.ingest.env_compatibility import check_action_bounds
from dt_jax.tools.ingest.parsing.read_context import ReadContext

# Weights would be misread, or would not fit, if any of these differed.
_ARCHITECTURE_KEYS = ("model.width", "model.heads", "data.frame_differences")


def open_source(settings: Settings) -> SavedRun:
    """Opens `init_from`, or its run of the same seed if it is a directory of several seeds."""
    directories = list_seed_directories(settings.init_from)
    if directories and settings.seed not in directories:
        raise UserError(
            f"init_from: {settings.init_from} has the seeds {sorted(directories)}, and not "
            f"seed={settings.seed}. Pretrain that seed, or set init_from to one seed's directory."
        )
    source = open_run(directories.get(settings.seed, settings.init_from))
    check_compatible(settings, source)
    return source


def check_same_normalizer(settings: Settings, source: SavedRun, first: SavedRun) -> None:
    """Seeds that train together share a normalizer, so their sources must too."""
    arrays, expected = source.normalizer.to_arrays(), first.normalizer.to_arrays()
    is_same = arrays.keys() == expected.keys() and all(
        np.array_equal(arrays[name], expected[name]) for name in arrays
    )
    shapes = [jax.tree.map(np.shape, run.state.params) for run in (source, first)]
    if not is_same or shapes[0] != shapes[1]:
        raise UserError(
            f"init_from: the runs of seeds {first.settings.seed} and {settings.seed} in "
            f"{settings.init_from} differ in their data or their model. Start each by itself."
        )


def align_to_source(episodes: Episodes, source: SavedRun) -> Episodes:
    """Returns `episodes` with the columns and categories of `source`, if they match by name.

    Otherwise they are returned unchanged, and `inherit_normalizer` names the difference.
    """
    sizes = source.normalizer.observation_space.size, len(source.normalizer.action_space.low)
    with contextlib.suppress(UserError):
        known = match_categories("", episodes.schema, "", source.schema)[0]
        if all(
            find_category(text, known[name]) >= 0
            for name, categories in episodes.schema.categories
            for text in categories
        ):
            return align_to_schema("init_from", source.fields, source.schema, sizes, episodes, "")
    return episodes


def inherit_action_type(settings: Settings, source: SavedRun) -> DataConfig:
    """Returns `settings.data`, with an integer action discrete or continuous as in `source`."""
    data, normalizer = settings.data, source.normalizer
    if data.actions != "auto" or len(normalizer.action_space.low) > 1:
        return data
    if normalizer.action_space.integer_mask is not None:
        return dataclasses.replace(data, actions="continuous")
    is_discrete = normalizer.action_space.choices and settings.env.id in ("", LEARNED_ENV_ID)
    return dataclasses.replace(data, actions="discrete") if is_discrete else data


def inherit_sizes(settings: Settings, source: SavedRun) -> Settings:
    """Returns `settings`, with the sizes and action limits of `source` wherever it has None."""
    current, source_values = to_flat_dict(settings), to_flat_dict(source.settings)
    keys = *registry.get_method(settings.method).architecture_keys, *LIMIT_KEYS
    return override_settings(
        settings, {key: source_values.get(key) for key in keys if current[key] is None}
    )


def inherit_normalizer(
    settings: Settings, fitted: Normalizer, task: Task, source: SavedRun
) -> Normalizer:
    """Returns the normalizer of `source`, which its embeddings expect, updated for this task."""
    inherited = source.normalizer._replace(
        reward_limit=fitted.reward_limit,
        reward_delay=fitted.reward_delay,
        goal=fitted.goal,
        lacks_rewards=fitted.lacks_rewards,
    )
    if settings.data.memory not in (None, steps := inherited.history_features.steps):
        raise UserError(
            f"init_from: {settings.init_from} has data.memory={steps}, and this run has "
            f"{settings.data.memory}. Add --config.data.memory={steps}."
        )
    fields, schema = task.fields, derive_schema(task, fitted.action_space)
    sizes = [
        (normalizer.observation_space.size, len(normalizer.action_space.low))
        for normalizer in (inherited, fitted)
    ]
    if sizes[0] != sizes[1]:
        raise UserError(
            f"init_from: {settings.init_from} has observations and actions of sizes {sizes[0]}, "
            f"and this run has {sizes[1]}."
        )
    if fitted.observation_space != inherited.observation_space:
        raise UserError(f"init_from: {settings.init_from} and this run see images of other shapes.")
    if fields and source.fields and fields != source.fields:
        raise UserError(
            f"init_from: {settings.init_from} observes {flatten.describe_fields(source.fields)}, "
            f"and this run {flatten.describe_fields(fields)}."
        )
    if schema.categories != source.schema.categories:
        raise UserError(
            f"init_from: {settings.init_from} knows the categories "
            f"{dict(source.schema.categories)}, and this run {dict(schema.categories)}."
        )
    _check_actions(settings, fitted.action_space, schema, task, source)
    if task.episodes is not None:
        inherited = inherited._replace(
            masked=fitted.masked,
            reset_period=fitted.reset_period,
            support=_merge_supports(inherited.support, fitted.support),
        )
    embeds_returns = (
        registry.get_method(settings.method).takes_target and source.method.takes_target
    )
    is_alike = embeds_returns or settings.method == source.settings.method
    if is_alike and settings.data.reward_scale is None:
        return inherited
    return inherited._replace(reward_scale=fitted.reward_scale)


def _check_actions(
    settings: Settings, space: ActionSpace, schema: Schema, task: Task, source: SavedRun
) -> None:
    inherited = source.normalizer.action_space
    if (size := len(space.low)) > 1:
        names = f"init_from ({settings.init_from})", source.schema.action_fields
        match_columns(*names, "This run", schema.action_fields, "actions", size)
    categories = [item.list_action_categories(len(space.low)) for item in (schema, source.schema)]
    # New data need not contain every discrete action.
    may_be_fewer = inherited.choices and not task.env_spec
    if may_be_fewer and space.table is not None and (inherited.encode(space.table) >= 0).all():
        space = dataclasses.replace(space, table=inherited.table)
    if task.episodes is not None and not (inherited.choices or task.env_spec):
        actions = task.episodes.in_memory_sample.actions
        issues = check_action_bounds(actions, inherited, settings.init_from)
        ReadContext.from_config(settings.data).resolve_issues(issues)
    tables = ([item.table] if item.choices else item.levels for item in (space, inherited))
    is_same = space.counts == inherited.counts and all(map(np.array_equal, *tables))
    if categories[0] != categories[1] or not is_same:
        descriptions = (
            discrete_actions.describe_action_space(inherited, source.schema),
            discrete_actions.describe_action_space(space, schema),
        )
        raise UserError(
            f"init_from: the actions of {settings.init_from} are {descriptions[0]}, and this "
            f"run's are {descriptions[1]}."
        )


def _merge_supports(first: DataSupport, second: DataSupport) -> DataSupport:
    """Returns the union. Unless both have clusters, it has only a range."""
    ranges = [s.observation_range for s in (first, second) if s.observation_range is not None]
    if not ranges:
        return DataSupport()
    observation_range = np.stack([np.min(ranges, axis=(0, 1)), np.max(ranges, axis=(0, 1))])
    if first.cluster_centers is None or second.cluster_centers is None:
        return DataSupport(observation_range)
    if np.array_equal(first.cluster_centers, second.cluster_centers):
        return second._replace(observation_range=observation_range)
    return DataSupport(
        observation_range,
        np.concatenate([first.cluster_centers, second.cluster_centers]),
        np.concatenate([first.cluster_shapes, second.cluster_shapes]),
    )


def check_compatible(settings: Settings, source: SavedRun) -> None:
    pair = source.settings, inherit_sizes(settings, source)
    architectures = {
        (run_settings.method, run_settings.transformer is None) for run_settings in pair
    }
    if len(architectures) > 1 and not all(run_settings.transformer for run_settings in pair):
        raise UserError(
            f"init_from: {settings.init_from} is a {source.method.name} run, which has no weights "
            f"in common with {settings.method}."
        )
    # A method that lacks one of the other's keys is built as that key's default says.
    first, second = (registry.get_method(run_settings.method) for run_settings in pair)
    defaults = to_flat_dict(first.defaults()) | to_flat_dict(second.defaults())
    source_values, current = (defaults | to_flat_dict(run_settings) for run_settings in pair)
    for key in (*_ARCHITECTURE_KEYS, *first.architecture_keys, *second.architecture_keys):
        if source_values.get(key) != current.get(key) and key not in to_flat_dict(settings):
            raise UserError(
                f"init_from: {settings.init_from} has {key}={source_values[key]}, and "
                f"{second.title} cannot use the weights of such a model."
            )
        if source_values.get(key) != current.get(key):
            raise UserError(
                f"init_from: {settings.init_from} has {key}={source_values[key]}, and this run has "
                f"{current[key]}. Add --config.{key}={source_values[key]}."
            )


def transfer_params(
    settings: Settings,
    initial_state: TrainState,
    source: SavedRun,
    log_message: Callable[[str], None],
) -> TrainState:
    """Copies each parameter of the same path and shape from `source`, and logs the rest."""
    initial, inherited = flatten_dict(initial_state.params), flatten_dict(source.state.params)
    copied = {
        path
        for path in initial.keys() & inherited.keys()
        if initial[path].shape == inherited[path].shape
    }
    task_groups = registry.get_method(settings.method).task_groups(settings)
    copied = {path for path in copied if path[0] not in task_groups}
    params = {path: inherited[path] if path in copied else value for path, value in initial.items()}
    table = ("policy", "timestep")
    if table in initial.keys() & inherited.keys() - copied:  # sized for episodes of another length
        rows = min(len(initial[table]), len(inherited[table]))
        params[table] = np.concatenate([inherited[table][:rows], initial[table][rows:]])
        copied.add(table)
    log_std_path = ("policy", "action_log_std", "kernel")
    if log_std_path in initial.keys() - copied and ("policy", "head", "kernel") in copied:
        params[log_std_path] = np.zeros_like(
            initial[log_std_path]
        )  # explore evenly about a DT's own actions

    # Fine-tuning goes on with the moments and the schedule that pretraining ended with.
    optimizers = dict(source.state.optimizers)
    average = {"average": optimizers.pop("average")} if "average" in optimizers else {}
    stored = TrainState(source.state.params, optimizers)
    restored = restore_structure(initial_state, stored)
    is_same_tree = len(jax.tree.leaves(restored)) == len(jax.tree.leaves(stored))
    keeps_optimizers = is_same_tree and not (settings.offline.updates or task_groups)
    extras = "normalisation and optimiser state" if keeps_optimizers else "normalisation"
    log_message(
        f"From {settings.init_from}, took: {_format_paths(copied, set(initial))}, and its {extras}."
    )
    log_message(f"  Not copied: {_format_paths(inherited.keys() - copied, set(inherited))}.")
    log_message(f"  Newly initialized: {_format_paths(initial.keys() - copied, set(initial))}.")
    if restored is None or not keeps_optimizers:
        return TrainState(unflatten_dict(params), initial_state.optimizers)
    optimizers = restored.optimizers | (average if settings.optimizer.average_rate else {})
    return TrainState(unflatten_dict(params), optimizers)


def _format_paths(selected: set[tuple[str, ...]], all_paths: set[tuple[str, ...]]) -> str:
    """Returns the shortest prefixes that cover `selected` and nothing else."""
    others = {path[:depth] for path in all_paths - selected for depth in range(1, len(path) + 1)}
    prefixes = {
        next(path[:depth] for depth in range(1, len(path) + 1) if path[:depth] not in others)
        for path in selected
    }
    return ", ".join(sorted(".".join(prefix) for prefix in prefixes)) or "nothing"
