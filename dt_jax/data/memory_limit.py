"""The memory limit on datasets, which readers check before they allocate."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

from dt_jax.common.errors import TooLargeError

MAX_STEP_COUNT = 2**31 - 1  # rows are indexed in int32
_COPIES = 4  # as read, as episodes, normalized, and on the device
_IMAGE_COPIES = 2  # they are never normalized, and stay on the host if they are large
_PROCESS_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _iterate_cgroup_limits() -> Iterator[int]:
    """Yields the memory limits of this process's cgroup and its ancestors."""
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        group, file = (
            Path(name.lstrip("/")),
            "memory.limit_in_bytes" if controller else "memory.max",
        )
        for path in (
            _CGROUP_ROOT / controller / ancestor / file for ancestor in (group, *group.parents)
        ):
            with contextlib.suppress(OSError, ValueError):  # there is none, or it is "max"
                yield int(path.read_text())


def get_memory_limit() -> float:
    """Returns the bytes of memory that this process may use."""
    return min(psutil.virtual_memory().total, *_iterate_cgroup_limits(), math.inf)


def check_memory_limit(step_count: int, size_bytes: int, *, is_image: bool = False) -> None:
    """Checks that a dataset fits in this process's memory limit.

    Raises:
        TooLargeError: If `size_bytes` exceeds 25% of the limit (50% for images), or `step_count`
            exceeds `MAX_STEP_COUNT`.
    """
    memory = get_memory_limit()
    if (
        size_bytes * (_IMAGE_COPIES if is_image else _COPIES) > memory
        or step_count > MAX_STEP_COUNT
    ):
        fraction = "half" if is_image else "a quarter"
        raise TooLargeError(
            f"It holds about {size_bytes / 1e9:,.1f} GB of arrays. The limit is "
            f"{MAX_STEP_COUNT:,} steps and {fraction} of the {memory / 1e9:,.1f} GB of memory "
            "that this process may use."
        )
