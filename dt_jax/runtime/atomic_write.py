"""Writes output files atomically."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dt_jax.common.errors import UserError


@contextlib.contextmanager
def write_atomically(path: Any) -> Iterator[Any]:
    """Yields a temporary path beside `path` (pathlib or epath), and renames it on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix is kept, since some libraries choose their format by it.
    temporary_path = path.with_name(f".draft-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_output_file(name: str, *suffixes: str) -> Path:
    """Validates the path of a file to write, before any work is done."""
    path = Path(name).expanduser()
    if "://" in name or path.suffix.lower() not in suffixes or path.is_dir():
        raise UserError(f"{name} must be a local file whose name ends in {' or '.join(suffixes)}.")
    nearest = next(directory for directory in path.absolute().parents if directory.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"Cannot write {path}: {nearest} is not a writable directory.")
    return path
