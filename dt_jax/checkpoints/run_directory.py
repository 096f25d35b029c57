"""A run directory: its path, its lock and its JSON files."""

import contextlib
import functools
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from etils import epath

from dt_jax.checkpoints import bucket_lock, hub
from dt_jax.common.errors import UserError
from dt_jax.runtime.atomic_write import write_atomically


class RunDirectory:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.name = os.fspath(location)
        self.is_local = "://" not in self.name
        self.is_on_hub = self.name.startswith(hub.HUB_PREFIX)

    @functools.cached_property
    def path(self) -> epath.Path:
        """An absolute path, as Orbax needs, or a bucket's URL. A run on the Hub is downloaded."""
        if self.is_on_hub:
            return epath.Path(hub.download_directory(self.name))
        return epath.Path(Path(self.name).expanduser().resolve() if self.is_local else self.name)

    @property
    def checkpoints(self) -> epath.Path:
        return self.path / "checkpoints"

    @property
    def pretrained(self) -> "RunDirectory":
        """The run directory of the checkpoint from which fine-tuning started."""
        directory = RunDirectory(f"{self.name.rstrip('/')}/pretrained")
        if self.is_on_hub:  # of the same revision
            directory.path = self.path / "pretrained"
        return directory

    def check_writable(self) -> None:
        if self.is_on_hub:
            raise UserError(
                f"{self.name} is read-only. To train from it, set init_from to it. To publish a "
                "run, write it to a local directory and upload that with `hf upload`."
            )

    def check_name(self) -> None:
        if re.search(r"\\|\[.+\]", self.path.as_posix()):  # Orbax takes them for a pattern
            raise UserError(
                f"The run directory {self.path} has square brackets or a backslash in its path, "
                "which Orbax cannot open. Rename it."
            )

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Creates and locks the directory. The lock of a dead process is released automatically."""
        self.check_writable()
        self.check_name()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Failed to create the run directory {self.name}: {error}") from error
        lock, error_message = self.path / ".lock", f"Another process is training in {self.name}."
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(
                    filelock.FileLock(lock, timeout=0)
                    if self.is_local
                    else bucket_lock.hold_lock(lock, error_message)
                )
            except filelock.Timeout:
                raise UserError(error_message) from None
            yield

    def write_text(self, name: str, text: str) -> None:
        self.check_writable()
        if not self.is_local:  # an object write is atomic, and has no rename
            (self.path / name).write_text(text)
            return
        with write_atomically(self.path / name) as temporary_path:
            temporary_path.write_text(text)

    def write_json(self, name: str, content: Any) -> None:
        self.write_text(name, json.dumps(content, indent=2) + "\n")


class StagingDirectory:
    """Where appended files are written: the run directory, or a local copy for a bucket."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._local = None if directory.is_local else tempfile.TemporaryDirectory()
        self.path = Path(self._local.name if self._local else directory.path)

    def upload(self) -> None:
        for file in filter(Path.is_file, self.path.rglob("*")) if self._local else ():
            (self._directory.path / file.relative_to(self.path)).write_bytes(file.read_bytes())

    def close(self) -> None:
        self.upload()
        if self._local:
            self._local.cleanup()


def check_directory_unused(directory: RunDirectory) -> None:
    """Raises `UserError` if a directory without a checkpoint holds results or unrelated files."""
    was_run = (directory.path / "metrics.jsonl").exists() and (
        directory.path / "tensorboard"
    ).exists()
    names = ["result.json", "pretrained", "estimate.json"]
    for name in names if was_run else [*names, "config.json", "metrics.jsonl"]:
        if (directory.path / name).exists():
            raise UserError(
                f"{directory.name} holds {name} but no checkpoint to resume. Choose another "
                "--workdir, or move that directory."
            )


def list_seed_directories(workdir: str | os.PathLike[str]) -> dict[int, str]:
    """Returns the run directory of each seed in `workdir`, or nothing if it is a run itself."""
    directory = RunDirectory(workdir)
    if not directory.path.is_dir() or directory.checkpoints.exists():
        return {}
    matches = (re.fullmatch(r"seed(0|[1-9]\d*)", path.name) for path in directory.path.iterdir())
    seeds = sorted(int(match[1]) for match in matches if match)
    return {seed: f"{os.fspath(workdir).rstrip('/')}/seed{seed}" for seed in seeds}
