"""Stores fitted networks under a digest of everything that determined them."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

import jax
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize

from dt_jax.common.types import Params
from dt_jax.runtime.atomic_write import write_atomically
from dt_jax.runtime.cache import get_cache_directory

_directory: ContextVar[Path | None] = ContextVar("fit_cache_directory", default=None)
_MAX_FILE_COUNT = 500  # of about 0.4 MB each


@contextlib.contextmanager
def enable_fit_cache() -> Iterator[None]:
    """Within it, `load_or_fit` uses the user's cache. The least recently used files are deleted."""
    token = _directory.set(directory := get_cache_directory("estimates"))
    try:
        yield
    finally:
        _directory.reset(token)
        with contextlib.suppress(OSError):  # another process may be deleting them too
            paths = sorted(directory.glob("*.msgpack"), key=lambda path: path.stat().st_mtime)
            for path in paths[:-_MAX_FILE_COUNT]:
                path.unlink()


@functools.cache
def _compute_source_digest() -> bytes:
    """A loss is code, so any change to the package invalidates the cache."""
    digest = hashlib.sha256(f"{jax.__version__} {jax.default_backend()}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def load_or_fit(
    description: str, table: np.ndarray, fit: Callable[[], list[Params]]
) -> list[Params]:
    """Returns the result of `fit`, which must follow from `description` and `table` alone."""
    if (directory := _directory.get()) is None:
        return fit()
    key = hashlib.sha256(_compute_source_digest() + description.encode() + table.tobytes())
    path = directory / f"{key.hexdigest()}.msgpack"
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            path.touch()
            return list(msgpack_restore(content[32:]))
    content = msgpack_serialize(networks := fit())
    with contextlib.suppress(OSError), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
    return networks
