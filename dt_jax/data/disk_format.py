"""The directory that `dt-jax convert` writes: a description and memory-mappable NumPy files.

NAME.npy holds the `Episodes` array of that name. Other files hold what would need a pass over the
steps: each `EpisodeSummary`, the returns-to-go, and example actions.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from dt_jax.common.errors import (
    UserError,
    prefix_errors,
    translate_field_errors,
    translate_parse_errors,
)
from dt_jax.common.schema import Schema
from dt_jax.data import memmap
from dt_jax.data.episodes import (
    EPISODE_FIELDS,
    STEP_FIELDS,
    Episodes,
    compute_fingerprint,
    get_arrays,
    read_into_memory,
)
from dt_jax.data.memmap import EpisodeSummary, MappedArray
from dt_jax.data.memory_limit import check_memory_limit
from dt_jax.runtime.cache import get_cache_directory

DESCRIPTION = "dt_jax_dataset.json"
VERSION = 1
EXAMPLES = "actions.examples"


def is_converted(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    # Unlike pathlib's, these take a name that is too long, as a list of sources may be.
    return os.path.isfile(os.path.expanduser(Path(source, DESCRIPTION)))  # noqa: PTH111, PTH113


def read_description(directory: Path) -> dict[str, Any]:
    with translate_parse_errors(DESCRIPTION):
        description = json.loads((directory / DESCRIPTION).read_bytes())
    with translate_field_errors(DESCRIPTION):
        if (version := description["version"]) > VERSION:
            raise UserError(
                f"The converted dataset has version {version}, and this dt_jax reads up to "
                f"{VERSION}. Upgrade dt_jax."
            )
    return dict(description)


def get_metadata(episodes: Episodes) -> dict[str, Any]:
    """Returns the fields of `episodes` that are not arrays, as JSON."""
    names = (
        "fields",
        "image_shape",
        "env_id",
        "env_kwargs",
        "reference_returns",
        "notes",
        "warnings",
    )
    schema = dataclasses.asdict(episodes.schema)
    return {name: getattr(episodes, name) for name in names} | {"schema": schema}


def build_episodes(arrays: Any, metadata: dict[str, Any]) -> Episodes:
    """Inverts `get_arrays` and `get_metadata`."""
    fields: dict[str, Any] = {name: arrays.get(name) for name in (*STEP_FIELDS, *EPISODE_FIELDS)}
    fields |= {name: tuple(metadata[name]) for name in ("image_shape", "notes", "warnings")}
    return Episodes(
        **fields,
        fields=tuple(map(tuple, metadata["fields"])),
        env_id=metadata["env_id"],
        env_kwargs=metadata.get("env_kwargs"),
        reference_returns=tuple(metadata.get("reference_returns") or ()) or None,
        schema=Schema.from_json(metadata["schema"]),
    )


def compute_stored_arrays(episodes: Episodes) -> dict[str, np.ndarray]:
    """Returns the per-step and per-episode arrays to store, by file name, without the examples."""
    arrays, lengths = get_arrays(episodes), episodes.lengths
    for name in ("observations", "actions"):
        if arrays[name].dtype != np.uint8 or name == "actions":
            summary = EpisodeSummary.from_values(arrays[name], lengths)._asdict()
            arrays |= {f"{name}.{statistic}": table for statistic, table in summary.items()}
    if (rewards := episodes.rewards) is not None:
        for name, values in (("rewards", rewards), ("clipped_rewards", rewards.clip(-1, 1))):
            sums = np.add.reduceat(values, episodes.starts, dtype=np.float64)
            to_go = memmap.compute_returns_to_go(values, lengths)
            arrays |= {name: values, f"{name}.sums": sums, f"{name}.to_go": to_go}
    return arrays


def open_episodes(directory: Path) -> Episodes:
    """Opens a converted dataset. Its per-step arrays stay on disk."""
    description = read_description(directory)
    with translate_field_errors(DESCRIPTION):
        if not description["fingerprint"]:
            raise UserError(
                "The conversion is incomplete. Run the same `dt-jax convert` command to resume it."
            )
        episodes = map_episodes(directory, description)
        _verify_content(directory, description, episodes)
        return dataclasses.replace(episodes, stored_fingerprint=description["fingerprint"])


def compute_checksums(directory: Path, description: dict[str, Any]) -> dict[str, int]:
    """Returns the CRC-32 of each array's file."""
    checksums = dict.fromkeys(description["arrays"], 0)
    for name in checksums:
        with _get_array_path(directory, name).open("rb") as file:
            while block := file.read(2**20):
                checksums[name] = zlib.crc32(block, checksums[name])
    return checksums


def _get_array_path(directory: Path, name: str) -> Path:
    return directory / f"{Path(name).name}.npy"


def _verify_content(directory: Path, description: dict[str, Any], episodes: Episodes) -> None:
    """Reads every file once. The cache records that, until one of them is written again."""
    marker = _get_verification_marker(directory, description)
    if marker and marker.exists():
        return
    if "checksums" in description:
        for name, checksum in compute_checksums(directory, description).items():
            if checksum != description["checksums"][name]:
                raise _create_corruption_error(name)
    elif compute_fingerprint(episodes) != description["fingerprint"]:  # from release 0.2.0
        raise _create_corruption_error("One of the files *")
    mark_verified(directory, description)


def mark_verified(directory: Path, description: dict[str, Any]) -> None:
    if marker := _get_verification_marker(directory, description):
        with contextlib.suppress(OSError):
            marker.touch()


def _get_verification_marker(directory: Path, description: dict[str, Any]) -> Path | None:
    stats = [_get_array_path(directory, name).stat() for name in description["arrays"]]
    stamps = [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
    digest = hashlib.sha256(repr((description["fingerprint"], stamps)).encode()).hexdigest()
    try:
        return get_cache_directory("verified") / digest
    except UserError:  # without a cache, the files are verified each time
        return None


def map_episodes(directory: Path, description: dict[str, Any]) -> Episodes:
    files = {
        name: _open_array(directory, name, *layout)
        for name, layout in description["arrays"].items()
    }
    arrays: dict[str, Any] = {n: np.array(files[n]) for n in files.keys() & set(EPISODE_FIELDS)}
    lengths = arrays["lengths"]
    if lengths.min() < 1 or lengths.sum() != len(files["actions"]):
        raise _create_corruption_error("lengths")

    def map_array(name: str) -> MappedArray:
        tables: Any = [files.get(f"{name}.{statistic}") for statistic in EpisodeSummary._fields]
        tables = [None if table is None else np.array(table) for table in tables]
        return MappedArray(
            files[name],
            lengths.cumsum() - lengths,
            lengths,
            None if tables[0] is None else EpisodeSummary(*tables),
            np.array(files[EXAMPLES]) if name == "actions" else None,
            files.get(f"{name}.to_go"),
            map_array("clipped_rewards") if name == "rewards" else None,
        )

    steps = {name: map_array(name) for name in files.keys() & set(STEP_FIELDS)}
    return build_episodes(arrays | steps, description["form"])


def _open_array(directory: Path, name: str, dtype: str, shape: list[int]) -> np.memmap:
    try:
        file = np.lib.format.open_memmap(_get_array_path(directory, name), "r")
    except (FileNotFoundError, ValueError, EOFError):
        file = None
    if file is None or (file.dtype, list(file.shape)) != (dtype, shape):
        raise _create_corruption_error(name)
    return file


def _create_corruption_error(name: str) -> UserError:
    return UserError(
        f"{name}.npy is missing or corrupt. Copy the directory again, or delete it and convert "
        "its source again."
    )


def load_into_memory(episodes: Episodes, purpose: str) -> Episodes:
    """Reads `episodes` into memory. `purpose` prefixes the error if they exceed the limit."""
    if episodes.is_on_disk:
        size = sum(array.nbytes for array in get_arrays(episodes).values())
        with prefix_errors(purpose):
            check_memory_limit(episodes.steps, size, is_image=bool(episodes.image_shape))
    return read_into_memory(episodes)
