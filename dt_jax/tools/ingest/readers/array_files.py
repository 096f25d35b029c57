"""Opens files of named arrays as trees: HDF5, zarr, NumPy, pickle and JSON."""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from dt_jax.common.errors import UserError, translate_parse_errors
from dt_jax.data.memory_limit import check_memory_limit
from dt_jax.tools.ingest.readers import lazy_arrays, safe_pickle, text_files

_NOT_SPACE = re.compile(r"\S")
ZARR_METADATA_FILES = (".zgroup", "zarr.json")


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    import h5py

    with translate_parse_errors("HDF5"):
        file = h5py.File(path, "r")
    with file:
        yield lazy_arrays.Hdf5Group(file)


@contextlib.contextmanager
def open_zarr(directory: Path) -> Iterator[Any]:
    yield _open_zarr_tree(directory)


def _open_zarr_tree(directory: Path) -> Any:
    driver, metadata_path = "zarr", directory / ".zarray"
    if not metadata_path.exists():
        driver, metadata_path = "zarr3", directory / "zarr.json"
    with translate_parse_errors("zarr"):
        metadata = dict(json.loads(metadata_path.read_bytes())) if metadata_path.exists() else {}
    if "shape" not in metadata:
        return {path.name: _open_zarr_tree(path) for path in directory.iterdir() if path.is_dir()}
    try:
        return lazy_arrays.ZarrArray(directory, driver, metadata.get("fill_value"))
    except ValueError as error:
        return _Unreadable(f"{directory.name} cannot be loaded ({str(error)[:200]}).")


class _Unreadable:
    """An array that raises an error only if it is used."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __len__(self) -> int:
        raise UserError(self._reason)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Any]:
    arrays = {}
    with translate_parse_errors(".npz"), zipfile.ZipFile(path) as archive:
        check_memory_limit(0, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            with archive.open(member) as file:
                name = member.filename.removesuffix(".npy")
                arrays[name] = _read_numpy_array(file, name)
    yield arrays


@contextlib.contextmanager
def open_npy(path: Path) -> Iterator[Any]:
    check_memory_limit(0, path.stat().st_size)
    with translate_parse_errors(".npy"), path.open("rb") as file:
        content = _read_numpy_array(file, "It")
    names = getattr(getattr(content, "dtype", None), "names", None)
    yield {name: content[name] for name in names} if names else content


def _read_numpy_array(file: IO[bytes], name: str) -> Any:
    """Reads one array. An object array is a pickle, which NumPy's loader would execute."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    header = (
        np.lib.format.read_array_header_1_0
        if is_first_version
        else np.lib.format.read_array_header_2_0
    )
    shape, _, dtype = header(file)
    if not dtype.hasobject:
        file.seek(0)
        return np.lib.format.read_array(file)
    try:
        content = safe_pickle.load_safely(file)
    except UserError as error:
        return _Unreadable(f"{name} cannot be loaded. {error}")
    return content if shape else content[0]


@contextlib.contextmanager
def open_pickle(path: Path) -> Iterator[Any]:
    check_memory_limit(0, path.stat().st_size)
    with translate_parse_errors("pickle"), path.open("rb") as file:
        content = safe_pickle.load_safely(file)
    yield content


@contextlib.contextmanager
def open_json(path: Path) -> Iterator[Any]:
    """Yields one document, or a list of those that follow each other, as in JSON lines."""
    check_memory_limit(0, 2 * path.stat().st_size)  # as Python's own numbers
    decoder, values, end = json.JSONDecoder(), [], 0
    with translate_parse_errors("JSON"), text_files.open_decompressed(path) as file:
        text = file.read().decode(text_files.detect_encoding(path)).removeprefix("\ufeff")
        while start := _NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
    if not values:
        raise UserError("It is empty.")
    del text
    yield values if len(values) > 1 else values[0]


OPENERS = {
    "hdf5": open_hdf5,
    "zarr": open_zarr,
    "npz": open_npz,
    "npy": open_npy,
    "pickle": open_pickle,
    "json": open_json,
}
