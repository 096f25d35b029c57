"""Writes any source as a converted directory, with only one batch of it in memory at a time.

Each batch is first saved as it was read, since a later one may bring a new category. The batches
are then aligned, and written into the directory's arrays. A killed command resumes at any stage.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.config.settings import DataConfig
from dt_jax.data import discrete_actions, disk_format
from dt_jax.data.disk_format import DESCRIPTION, EXAMPLES
from dt_jax.data.episodes import (
    STEP_FIELDS,
    Episodes,
    compute_fingerprint,
    get_arrays,
    select_episodes,
)
from dt_jax.data.memory_limit import MAX_STEP_COUNT
from dt_jax.runtime.atomic_write import write_atomically
from dt_jax.runtime.console import ProgressBar
from dt_jax.tools.ingest import alignment, load_batches, reward_functions
from dt_jax.tools.ingest.batches import ResumeCursor
from dt_jax.tools.ingest.load import get_read_keys
from dt_jax.tools.ingest.load_batches import BatchSource
from dt_jax.tools.ingest.parsing.categories import Vocabulary
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.pipeline import MAX_MESSAGE_COUNT
from dt_jax.tools.ingest.validation.duplicates import StepHistory
from dt_jax.tools.ingest.validation.joined_data import validate_episodes

_BATCH_DIRECTORY, _TEMPLATE, _LOCK = "parsed", "template.npz", ".lock"
_TEMPLATE_STEPS = 5000


def convert_dataset(source: str, directory: Path, data: DataConfig) -> Episodes:
    """Returns the directory's episodes, which are on disk."""
    reward, history = reward_functions.resolve_reward_function(None, data.reward), StepHistory()
    sources, context = (
        load_batches.open_sources(source, data, history),
        ReadContext.from_config(data),
    )
    if any(
        directory.resolve().is_relative_to(Path(s.name).expanduser().resolve()) for s in sources
    ):
        raise UserError(f"--out={directory} lies within the source. Choose a directory outside it.")
    batch_directory = directory / _BATCH_DIRECTORY
    with _lock_directory(directory, _hash_origin(sources, data), data) as description:
        if not description["fingerprint"]:
            if "arrays" not in description or not batch_directory.exists():
                _save_batches(sources, batch_directory, history)
                if reward:
                    _relabel_batches(batch_directory, reward, context)
                _allocate_arrays(directory, description, context)
            _fill_arrays(directory, description, context)
            episodes = disk_format.map_episodes(directory, description)
            description["form"]["notes"] = validate_episodes(
                episodes, context, is_joined=True
            ).notes
            description["fingerprint"] = compute_fingerprint(episodes)
            description["checksums"] = disk_format.compute_checksums(directory, description)
            disk_format.mark_verified(directory, description)
            _write_description(directory, description)
        shutil.rmtree(batch_directory, ignore_errors=True)
    return disk_format.open_episodes(directory)


def _hash_origin(sources: list[BatchSource], data: DataConfig) -> str:
    """Returns a hash that changes with the files, the keys and the reward function."""
    paths = [path for source in sources for path in source.paths]
    paths += [reward_functions.get_reward_file(data.reward)] if data.reward else []
    files = (file for path in paths for file in (sorted(path.rglob("*")) or [path]))
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime) for file in files]
    names = [source.name for source in sources if not source.paths]
    keys = {key: value for key, value in get_read_keys(data).items() if value or key != "na_values"}
    return hashlib.sha256(json.dumps([names, stamps, keys, data.reward]).encode()).hexdigest()


@contextlib.contextmanager
def _lock_directory(directory: Path, origin: str, data: DataConfig) -> Iterator[dict[str, Any]]:
    """Yields the description. A finished conversion, or a user's file, is never overwritten."""
    is_converted, names = disk_format.is_converted(directory), (p.name for p in directory.glob("*"))
    if not (is_converted or all(name.startswith((_LOCK, ".draft-")) for name in names)):
        raise UserError(f"--out={directory} is not empty. Choose a new directory.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / _LOCK, timeout=0).acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is converting into {directory}.") from None
    with lock:
        description = disk_format.read_description(directory) if is_converted else {}
        if description.get("origin") != origin:
            if description.get("fingerprint"):
                raise UserError(
                    f"--out={directory} holds a conversion of other files, or under other keys. "
                    "Choose a new directory, or delete that one."
                )
            # What a rejected or a killed command had read no longer holds.
            shutil.rmtree(directory / _BATCH_DIRECTORY, ignore_errors=True)
            description = {"version": disk_format.VERSION, "origin": origin, "fingerprint": ""}
            description["keys"] = get_read_keys(data) | {"reward": data.reward}
            _write_description(directory, description)
        yield description


def _write_description(directory: Path, description: dict[str, Any]) -> None:
    with write_atomically(directory / DESCRIPTION) as temporary_path:
        temporary_path.write_text(json.dumps(description, indent=1) + "\n")


def _list_batch_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("[0-9]*.npz"))


def _save_batch(path: Path, episodes: Episodes, metadata: dict[str, Any], **arrays: Any) -> None:
    metadata = metadata | {"form": disk_format.get_metadata(episodes), "steps": episodes.steps}
    metadata |= {"episodes": len(episodes), "signature": _get_signature(episodes)}
    with write_atomically(path) as temporary_path:
        arrays |= get_arrays(episodes) | {"metadata": np.bytes_(json.dumps(metadata))}
        np.savez(temporary_path, **arrays)


def _read_metadata(path: Path) -> dict[str, Any]:
    with np.load(path) as arrays:
        return dict(json.loads(arrays["metadata"].item()))


def _load_batch(path: Path) -> Episodes:
    with np.load(path) as arrays:
        return disk_format.build_episodes(arrays, _read_metadata(path)["form"])


def _get_signature(episodes: Episodes) -> str:
    """Returns the same text for episodes that can be concatenated as they are."""
    arrays = [(name, array.dtype, array.shape[1:]) for name, array in get_arrays(episodes).items()]
    return repr((arrays, episodes.fields, episodes.image_shape, episodes.schema))


def _restore_cursor(paths: list[Path], history: StepHistory) -> tuple[int, ResumeCursor]:
    """Returns the index of the source that was being read, and its cursor."""
    source_index, cursor = 0, ResumeCursor()
    for path, metadata in zip(paths, map(_read_metadata, paths), strict=True):
        history.add_steps(np.load(hashes := path.with_suffix(".npy"), "r"), hashes)
        starts = (cursor.starts if metadata["source"] == source_index else {}) | metadata["starts"]
        source_index, vocabulary = metadata["source"], Vocabulary(*metadata["vocabulary"])
        cursor = ResumeCursor(tuple(metadata["last"]), {}, starts, metadata["fill"], vocabulary)
    for index, position in enumerate(metadata["pending"] if paths else ()):
        with np.load(paths[-1]) as arrays:
            cursor.pending[tuple(position)] = arrays[f"pending_{index}"]
    return source_index, cursor


def _save_batches(sources: list[BatchSource], directory: Path, history: StepHistory) -> None:
    """Saves each batch with its steps' hashes, and the cursor that follows it."""
    paths = _list_batch_files(directory)
    first, cursor = _restore_cursor(paths, history)
    indices, steps = itertools.count(len(paths)), sum(_read_metadata(p)["steps"] for p in paths)
    with contextlib.closing(ProgressBar("Reading", None, "steps", steps)) as progress:
        for source_index, source in enumerate(sources[first:], first):
            cursor = cursor if source_index == first else ResumeCursor()
            saved_count = len(cursor.starts)
            for episodes, hashes in source.iterate_batches(cursor):
                if (steps := steps + episodes.steps) > MAX_STEP_COUNT:
                    raise UserError(f"It has over {MAX_STEP_COUNT:,} steps. Convert some of them.")
                path = directory / f"{next(indices):09d}.npy"
                with write_atomically(path) as temporary_path:
                    np.save(temporary_path, hashes := np.sort(hashes))
                history.add_steps(hashes, path)
                metadata = {
                    "source": source_index,
                    "name": source.name,
                    "last": cursor.last,
                    "pending": list(cursor.pending),
                    "starts": dict(itertools.islice(cursor.starts.items(), saved_count, None)),
                    "fill": cursor.fill_values,
                    "vocabulary": [
                        sorted(cursor.vocabulary.columns),
                        list(cursor.vocabulary.codes),
                    ],
                }
                pending = {f"pending_{i}": rows for i, rows in enumerate(cursor.pending.values())}
                _save_batch(path.with_suffix(".npz"), episodes, metadata, **pending)
                saved_count = len(cursor.starts)
                progress.update(steps)
    if not steps:
        raise UserError("The source holds no steps.")


def _create_template(paths: list[Path], context: ReadContext) -> Episodes:
    """Returns a few episodes with the columns and the categories that suit all the batches."""
    samples: dict[str, Episodes] = {}
    for path in {_read_metadata(path)["signature"]: path for path in paths}.values():
        episodes, name = _load_batch(path), _read_metadata(path)["name"]
        name += f" (batch {int(path.stem) + 1})" * (name in samples)
        samples[name] = select_episodes(episodes, episodes.starts < _TEMPLATE_STEPS)
    return alignment.concatenate_sources(alignment.align_sources(samples, context))


def _load_aligned(path: Path, template: Episodes, context: ReadContext) -> dict[str, Episodes]:
    pair = {"the other data": template, _read_metadata(path)["name"]: _load_batch(path)}
    return alignment.align_sources(pair, context)


def _relabel_batches(directory: Path, reward: Any, context: ReadContext) -> None:
    """The function sees the columns of all the sources together, as it does in memory."""
    template = _create_template(paths := _list_batch_files(directory), context)
    for path in paths:
        if not (metadata := _read_metadata(path)).get("is_relabelled"):
            _, episodes = _load_aligned(path, template, context).values()
            episodes = reward_functions.relabel_rewards(episodes, reward)
            _save_batch(path, episodes, metadata | {"is_relabelled": True})


def _allocate_arrays(directory: Path, description: dict[str, Any], context: ReadContext) -> None:
    paths = _list_batch_files(directory / _BATCH_DIRECTORY)
    template, records, arrays = (
        _create_template(paths, context),
        list(map(_read_metadata, paths)),
        {},
    )
    _save_batch(directory / _BATCH_DIRECTORY / _TEMPLATE, template, {})
    edges = {k: np.cumsum([0, *(r[k] for r in records)]).tolist() for k in ("steps", "episodes")}
    for name, values in disk_format.compute_stored_arrays(template[0]).items():
        shape = edges[_get_row_kind(name)][-1], *values.shape[1:]
        np.lib.format.open_memmap(directory / f"{name}.npy", "w+", values.dtype, shape)
        arrays[name] = values.dtype.str, list(shape)
    form = disk_format.get_metadata(template) | _merge_metadata([r["form"] for r in records])
    description |= {"form": form, "arrays": arrays, "batches": edges}
    _write_description(directory, description)


def _merge_metadata(forms: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the batches' environment, and their first message of each kind."""
    merged: dict[str, Any] = {
        key: forms[0][key] if all(form[key] == forms[0][key] for form in forms) else None
        for key in ("env_id", "env_kwargs", "reference_returns")
    }
    for key in ("notes", "warnings"):
        by_kind: dict[str, str] = {}
        for text in (text for form in forms for text in form[key]):
            by_kind.setdefault(re.sub(r"\b\d[\d,]*", "", text), text)
        merged[key] = list(by_kind.values())[:MAX_MESSAGE_COUNT]
    note = f"It was read in {len(forms):,} batches. A count of cells or rows is that of one batch."
    return merged | {"notes": merged["notes"] + [note] * (len(forms) > 1)}


def _get_row_kind(name: str) -> str:
    is_per_step = name.removeprefix("clipped_").removesuffix(".to_go") in STEP_FIELDS
    return "steps" if is_per_step else "episodes"


def _fill_arrays(directory: Path, description: dict[str, Any], context: ReadContext) -> None:
    """A batch is deleted once it is in the arrays, so the disk holds the data about once."""
    template, edges = _load_batch(directory / _BATCH_DIRECTORY / _TEMPLATE), description["batches"]
    examples_path = directory / f"{EXAMPLES}.npy"
    with contextlib.closing(ProgressBar("Writing", edges["steps"][-1], "steps")) as progress:
        for path in _list_batch_files(directory / _BATCH_DIRECTORY):
            if _read_metadata(path)["signature"] == _get_signature(template):
                episodes = _load_batch(path)
            else:
                joined = alignment.concatenate_sources(_load_aligned(path, template, context))
                episodes = select_episodes(joined, np.arange(len(joined)) >= len(template))
            index = int(path.stem)
            for name, values in disk_format.compute_stored_arrays(episodes).items():
                _write_rows(directory / f"{name}.npy", edges[_get_row_kind(name)][index], values)
            actions = np.concatenate(
                [*([np.load(examples_path)] if index else []), episodes.actions]
            )
            with write_atomically(examples_path) as temporary_path:
                np.save(temporary_path, discrete_actions.select_example_actions(actions))
            path.unlink()
            progress.update(edges["steps"][index + 1])
    examples = np.load(examples_path)
    description["arrays"][EXAMPLES] = examples.dtype.str, list(examples.shape)


def _write_rows(path: Path, first: int, values: np.ndarray) -> None:
    """Writes without a memory map, with which a full disk would crash the process."""
    layout = np.lib.format.open_memmap(path, "r")
    assert (layout.dtype, layout.shape[1:]) == (values.dtype, values.shape[1:])
    with path.open("r+b") as file:
        file.seek(layout.offset + first * layout.strides[0])
        file.write(np.ascontiguousarray(values).data)
        file.flush()
        os.fsync(file.fileno())
