"""Reading and writing Minari datasets. Minari is used nowhere else."""

import contextlib
import dataclasses
import functools
import json
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import gymnasium
import numpy as np
from packaging.version import Version

from dt_jax.common.errors import UserError, translate_parse_errors
from dt_jax.common.flatten import iterate_leaves, split_vectors
from dt_jax.common.images import SCREEN_SHAPE, resize_screen
from dt_jax.data.episodes import Episodes
from dt_jax.data.memory_limit import check_memory_limit
from dt_jax.envs.gymnasium_spaces import serialize_kwargs
from dt_jax.tools.ingest.batches import Unit
from dt_jax.tools.ingest.parsing.array_groups import ArrayGroup, from_episodes
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.pipeline import parse_episodes

# Earlier versions stored raw images, and Minari takes a missing jpeg_encoding key for true.
_FIRST_JPEG_VERSION = Version("0.5.3")


def _find_data_directory(path: Path) -> Path | None:
    """Returns the directory of `metadata.json`, given it, the dataset's directory or main file."""
    is_main_file = path.name in ("main_data.hdf5", "metadata.json")
    candidates = path / "data", path, *[path.parent] * is_main_file
    return next(
        (directory for directory in candidates if (directory / "metadata.json").is_file()), None
    )


def find_dataset(source: str) -> Path | str | None:
    """Returns the data directory or the id that `source` names, if it is a dataset of Minari's."""
    name = source.removeprefix("minari:")
    return _find_data_directory(Path(name).expanduser()) or (name if name != source else None)


def parse_dataset(dataset: Any, context: ReadContext) -> Episodes:
    episodes = parse_episodes(_iterate_groups(dataset, context), context)
    return dataclasses.replace(episodes, notes=(), **_describe_env(dataset))


def _describe_env(dataset: Any) -> dict[str, Any]:
    """Returns the fields of `Episodes`. The entry point is left out, since it names code."""
    return {
        "env_id": _get_env_id(dataset),
        "env_kwargs": serialize_kwargs(dataset.env_spec),
        "reference_returns": _get_reference_returns(dataset.storage.metadata),
    }


def _get_reference_returns(metadata: dict[str, Any]) -> tuple[float, float] | None:
    match metadata.get("ref_min_score"), metadata.get("ref_max_score"):
        case int() | float() as random, int() | float() as expert if random < expert:
            return float(random), float(expert)
    return None


def list_units(
    dataset: str | Path, context: ReadContext
) -> tuple[list[Path], list[Unit], dict[str, Any]]:
    """Returns the dataset's files, one unit for each episode, and its environment's fields."""
    directory, opened = open_dataset(dataset)
    indices = range(opened.total_episodes)
    with translate_parse_errors("Minari"):
        lengths = [
            metadata["total_steps"] for metadata in opened.storage.get_episode_metadata(indices)
        ]
    _check_totals(opened, len(lengths), sum(lengths))

    def read_groups(index: int) -> list[list[ArrayGroup]]:
        (episode,) = _iterate_episodes(opened, [index])
        return [from_episodes([(index, _get_episode_arrays(opened, episode))], context)]

    units = [Unit(functools.partial(read_groups, i), str(directory)) for i in indices]
    return sorted(directory.iterdir()), units, _describe_env(opened)


def open_dataset(dataset: str | Path) -> tuple[Path, Any]:
    """Opens a data directory, or an id, which Minari downloads if it does not have it."""
    import minari

    directory = dataset if isinstance(dataset, Path) else _fetch_dataset(dataset)
    with translate_parse_errors("Minari's metadata.json"):
        metadata = dict(json.loads((directory / "metadata.json").read_bytes()))
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise UserError(
            "Its metadata.json lists no spaces, so Minari would run the code that its env_spec "
            "names. If you trust it, load it with Minari and pass its episodes from Python."
        )
    if (version := str(metadata.get("minari_version"))) not in minari.supported_dataset_versions:
        raise UserError(
            f"Its minari_version is {version}, which the installed Minari {minari.__version__} "
            "does not read. If the dataset is newer, upgrade Minari."
        )
    with translate_parse_errors("Minari"):
        storage = minari.dataset.minari_storage.MinariStorage.read(directory)
        if "jpeg_encoding" not in metadata and Version(version) < _FIRST_JPEG_VERSION:
            spaces = storage.observation_space, storage.action_space
            storage = type(storage)(directory, *spaces, jpeg_encoding=False)
        return directory, minari.MinariDataset(storage)


def _iterate_episodes(dataset: Any, indices: Iterable[int]) -> Iterator[Any]:
    with translate_parse_errors("Minari"):
        yield from dataset.iterate_episodes(indices)


def _get_env_id(dataset: Any) -> str | None:
    return dataset.env_spec and dataset.env_spec.id


def _get_episode_arrays(dataset: Any, record: Any) -> dict[str, Any]:
    episode = {name: getattr(record, name) for name in ("observations", "actions", "rewards")}
    episode["terminations"] = record.terminations[-1]
    is_atari = (_get_env_id(dataset) or "").startswith("ALE/")
    return _resize_screens(episode) if is_atari else episode


def _iterate_groups(dataset: Any, context: ReadContext) -> Iterator[list[ArrayGroup]]:
    count, steps = 0, 0
    for record in _iterate_episodes(dataset, dataset.episode_indices):
        episode = _get_episode_arrays(dataset, record)
        if not count:
            arrays = [np.asarray(values) for _, values in iterate_leaves(episode)]
            size = sum(values[0].nbytes for values in arrays if values.ndim) * dataset.total_steps
            is_image = any(values.dtype == np.uint8 for values in arrays)
            check_memory_limit(dataset.total_steps, size, is_image=is_image)
        yield from_episodes([(count, episode)], context)
        count, steps = count + 1, steps + len(record.rewards)
    _check_totals(dataset, count, steps)


def _check_totals(dataset: Any, count: int, steps: int) -> None:
    if (count, steps) != (dataset.total_episodes, dataset.total_steps) or not count:
        raise UserError(
            f"Minari read {count} episodes of {steps} steps, but the dataset declares "
            f"{dataset.total_episodes} of {dataset.total_steps}."
        )


def _resize_screens(episode: dict[str, Any]) -> dict[str, Any]:
    """Resizes Minari's full Atari screens, which are 14 times the size of the papers' frames."""
    if episode["observations"].shape[1:3] != SCREEN_SHAPE:
        return episode
    return episode | {
        "observations": np.stack([resize_screen(screen) for screen in episode["observations"]])
    }


def _fetch_dataset(dataset_id: str) -> Path:
    import minari

    directory = minari.storage.get_dataset_path(dataset_id)
    # Minari downloads straight into the dataset's directory, so only this marker tells a partial
    # download from a complete one. It is made before the directory, and so is checked after it.
    marker = directory.with_name(f".{directory.name}.unfinished")
    if not directory.exists() or marker.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        # One lock for all datasets, since they share their namespaces' metadata.
        with filelock.FileLock(minari.storage.get_dataset_path() / ".download.lock"):
            if not directory.exists() or marker.exists():
                _download_dataset(dataset_id, directory, marker)
    if not _find_data_directory(directory):
        raise UserError(f"{directory} has no data/metadata.json. Delete it to have it downloaded.")
    return directory / "data"


def _download_dataset(dataset_id: str, directory: Path, marker: Path) -> None:
    import minari

    marker.touch()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            minari.download_dataset(dataset_id, force_download=directory.exists())
    except Exception as error:  # Minari and its hub client share no error type
        if not directory.exists():
            marker.unlink()
        raise UserError(
            f"Minari cannot download it ({type(error).__name__}: {error}). "
            f"Try again, or give the path of a complete copy, such as {directory}."
        ) from error
    marker.unlink()


def get_new_dataset_directory(dataset_id: str) -> Path:
    """Returns the directory for a new dataset. Rejects an id that is malformed or in use."""
    import minari

    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{dataset_id!r} is not a Minari id, which looks like 'mine/hopper-v0'."
        ) from error
    if (directory := minari.storage.get_dataset_path(dataset_id)).exists():
        raise UserError(f"Minari already has {dataset_id}, in {directory}. Choose another version.")
    return directory


def write_minari(dataset_id: str, episodes: Episodes, env: gymnasium.Env, algorithm: str) -> Path:
    import minari

    directory = get_new_dataset_directory(dataset_id)
    assert episodes.final_observations is not None

    def create_buffer(index: int, episode: Episodes) -> Any:
        observations = np.concatenate([episode.observations, episode.final_observations])
        last = np.arange(episode.steps) == episode.steps - 1
        return minari.data_collector.EpisodeBuffer(
            id=index,
            observations=split_vectors(observations, env.observation_space.sample()),
            actions=split_vectors(episode.actions, env.action_space.sample()),
            rewards=episode.rewards,
            terminations=last & episode.terminated[0],
            truncations=last & ~episode.terminated[0],
        )

    buffers = [create_buffer(*item) for item in enumerate(episodes)]
    try:
        with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and a link
            minari.create_dataset_from_buffers(
                dataset_id,
                buffers,
                # One that was registered by its class has no name for Minari to record.
                env if env.spec and isinstance(env.spec.entry_point, str) else None,
                observation_space=env.observation_space,
                action_space=env.action_space,
                algorithm_name=algorithm,
                jpeg_encoding=False,  # which would change the pixels
            )
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)  # a partial dataset would block its id
        raise
    return directory
