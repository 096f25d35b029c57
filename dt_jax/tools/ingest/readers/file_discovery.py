"""From a path or a pattern to its files, and from each file's name to its reader."""

import collections
import contextlib
import glob
import hashlib
import json
import os
import re
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dt_jax.common.errors import (
    UserError,
    prefix_errors,
    translate_field_errors,
    translate_parse_errors,
)
from dt_jax.common.formatting import format_names
from dt_jax.data.column_names import get_natural_sort_key
from dt_jax.data.episodes import Episodes
from dt_jax.data.memory_limit import check_memory_limit
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.array_groups import ArrayGroup, split_into_groups
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.pipeline import parse_episodes
from dt_jax.tools.ingest.readers import array_files, text_files

_SUFFIXES = {
    "csv": ".csv .tsv .txt",
    "parquet": ".parquet .pq",
    "arrow": ".feather .arrow",
    "workbook": ".xlsx .xlsm .xls .ods",
    "hdf5": ".hdf5 .h5 .hdf",
    "npz": ".npz",
    "npy": ".npy",
    "pickle": ".pkl .pickle",
    "json": ".json .jsonl .ndjson",
}
TABLE_FORMATS = ("csv", "parquet", "arrow", "workbook")
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_COMPRESSED = text_files.COMPRESSION_SUFFIXES
# A stem, its suffix, and what logrotate and compression add to that.
_NAME = re.compile(rf"(.*?)(\.[a-z][a-z0-9]*)(?:\.(\d+)|-[\d-]+)?({'|'.join(_COMPRESSED)})?")
# These often stand beside logs of another format. The first group that a directory has is read.
_AUXILIARY = (".txt", ".json"), (".xlsx", ".xlsm", ".xls", ".ods", ".npy", ".feather", ".arrow")
_DOCUMENTATION_STEMS = ("readme", "license", "licence", "notes", "meta", "metadata")
_ARCHIVES = (*_COMPRESSED, ".7z", ".rar", ".tar", ".tgz")
_MIN_DUPLICATE_BYTES = 1024  # smaller files may be equal by chance, as empty logs are


class FileSet(NamedTuple):
    file_format: str
    paths: list[Path]  # in the order to read them
    ignored_columns: Sequence[str] = ()


def is_existing_source(source: str) -> bool:
    """Whether it is a path, or a pattern that some path matches."""
    path = os.path.expanduser(source)  # noqa: PTH111
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH110, PTH207


def _get_format_suffix(path: Path) -> str:
    """Returns the suffix that names its format, or "" if no reader takes it."""
    if not (match := _NAME.fullmatch(path.name.lower())) or match[2] not in _FORMATS:
        return ""
    return match[2] if not match[4] or _FORMATS[match[2]] in ("csv", "json") else ""


def _get_rotation_key(path: Path) -> tuple[object, ...]:
    """Sorts by name, except that log.csv.2 is older than log.csv.1 and log.csv."""
    if not (_get_format_suffix(path) and (match := _NAME.fullmatch(path.name.lower()))):
        return get_natural_sort_key(str(path)), 0, False, ""
    base = str(path)[: len(str(path)) - len(match[0]) + match.end(2)]
    is_newest = match[0] == match[1] + match[2]
    return get_natural_sort_key(base), -int(match[3] or 0), is_newest, path.name


def get_only_split(splits: Sequence[str]) -> str:
    if len(splits) != 1:
        raise UserError(f"It has the splits {format_names(splits)}. Choose one of them.")
    return splits[0]


def find_files(source: Path, context: ReadContext) -> FileSet:
    """Returns the files of a file, a directory or a pattern."""
    if not (source.exists() or any(character in str(source) for character in "*?[")):
        raise UserError(
            "There is no such file or directory. A dataset's name starts with d4rl:, minari:, dqn: "
            "or builtin:."
        )
    if any((source / name).is_file() for name in array_files.ZARR_METADATA_FILES):
        return FileSet("zarr", [source])
    if (source / "meta/info.json").is_file():
        from dt_jax.tools.ingest.readers import tables  # Arrow is slow to import

        return FileSet("parquet", *tables.list_lerobot_files(source, context))
    # These two are what Hugging Face's `save_to_disk` writes.
    for name, key in (("dataset_dict.json", "splits"), ("state.json", "_data_files")):
        if (source / name).is_file() and any(source.rglob("*.arrow")):
            with translate_parse_errors(name), translate_field_errors(name):
                entries = json.loads((source / name).read_bytes())[key]
                if key == "_data_files":
                    return FileSet("arrow", [source / Path(e["filename"]).name for e in entries])
            return find_files(source / Path(get_only_split(entries)).name, context)
    if source.is_file() and not _get_format_suffix(source):
        raise UserError(f"Its name does not end in one of {' '.join(_FORMATS)}.")
    paths = [source] if source.is_file() else _select_files(source, context)
    context.resolve_issues(_check_duplicate_files(paths, context))
    return FileSet(_FORMATS[_get_format_suffix(paths[0])], paths)


def read_path(source: Path, context: ReadContext) -> Episodes:
    file_format, paths, _ = files = find_files(source, context)
    if file_format in TABLE_FORMATS:
        from dt_jax.tools.ingest.readers import tables  # Arrow is slow to import

        return parse_episodes(tables.read_groups(*files, context), context)
    check_memory_limit(0, sum(path.stat().st_size for path in paths) * (len(paths) > 1) // 2)
    with contextlib.closing(iterate_groups(file_format, context, paths)) as batches:
        return parse_episodes(batches, context)


def iterate_groups(
    file_format: str, context: ReadContext, paths: Sequence[Path]
) -> Generator[list[ArrayGroup]]:
    """A file stays open until its groups have been read."""
    for path in paths:
        name = str(path) * (len(paths) > 1)
        with contextlib.ExitStack() as stack:
            with prefix_errors(name and f"In {name}"):
                tree = stack.enter_context(array_files.OPENERS[file_format](path))
                groups = split_into_groups(tree, context)
            yield [group._replace(files=((name, 0),)) for group in groups]


def _select_files(source: Path, context: ReadContext) -> list[Path]:
    pattern = f"{glob.escape(str(source))}/**" if source.exists() else str(source)
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)), key=_get_rotation_key)  # noqa: PTH207
    # Excel keeps a lock beside an open file, and Spark a marker beside its parts.
    files = [path for path in matches if path.is_file() and not path.name.startswith(("~$", "_"))]
    suffixes, ranks = {path: _get_format_suffix(path) for path in files}, {}
    for path in filter(suffixes.get, files):
        rank = next((i for i, group in enumerate(_AUXILIARY, 1) if suffixes[path] in group), 0)
        ranks[path] = rank + 2 * (rank and path.stem.lower() in _DOCUMENTATION_STEMS)
    best_rank = min(ranks.values(), default=0)
    if not (paths := [path for path, rank in ranks.items() if rank == best_rank]):
        raise UserError(
            (
                "It is no dataset of Minari, zarr, LeRobot, Hugging Face, RL Unplugged or DQN "
                "Replay, and no file in it"
                if source.is_dir()
                else "No file matches the pattern and"
            )
            + f" ends in one of {' '.join(_FORMATS)}."
        )
    if len(formats := {_FORMATS[suffixes[path]]: suffixes[path] for path in paths}) > 1:
        raise UserError(
            f"It has files of several formats: {format_names(list(formats.values()))}. Choose one "
            f"with a pattern that ends in *{suffixes[paths[0]]}."
        )
    unread = sorted(set(files) - set(paths))
    context.resolve_issues(_check_unread_files(unread, paths, context))
    context.notes.append(
        f"Read {len(paths):,} files, from {paths[0]} to {paths[-1].name}."
        + f" Skipped {format_names([path.name for path in unread])}." * bool(unread)
    )
    return paths


def _remove_numbers(name: object) -> str:
    return re.sub(r"\d+", "0", str(name))


def _check_duplicate_files(paths: list[Path], context: ReadContext) -> Iterator[Issue]:
    """Numbered episodes of a deterministic task may be equal, unlike "day3" and "day3 - Copy"."""
    by_size, names = collections.defaultdict(list), set(paths)
    for path in sorted(paths, key=lambda path: len(str(path))):
        is_compressed_copy = path.suffix in _COMPRESSED and path.with_suffix("") in names
        by_size[(path.with_suffix("") if is_compressed_copy else path).stat().st_size].append(path)
    duplicates = {}
    for size, group in by_size.items():
        originals: dict[bytes, Path] = {}
        has_other_names = len(set(map(_remove_numbers, group))) > 1
        for path in group if group[1:] and (has_other_names or "copies" in context.mend) else ():
            with translate_parse_errors("a file"), text_files.open_decompressed(path) as file:
                original = originals.setdefault(hashlib.file_digest(file, "sha256").digest(), path)
            if path != original and (size >= _MIN_DUPLICATE_BYTES or original.stem in path.name):
                duplicates[path] = original

    def drop_duplicates() -> None:
        paths[:] = [path for path in paths if path not in duplicates]

    if duplicates:
        pairs = sorted(duplicates.items(), key=lambda pair: len(set(map(_remove_numbers, pair))))
        message = "{} is a copy of {}.".format(*pairs[-1])
        message += f" There are {len(pairs):,} such files." * (len(pairs) > 1)
        yield Issue(
            "copies", message, drop_duplicates, len(set(map(_remove_numbers, pairs[-1]))) > 1
        )


def _check_unread_files(
    unread: list[Path], paths: list[Path], context: ReadContext
) -> Iterator[Issue]:
    """A file of another format may be a part of the log, unless it is named for one
    that is read.
    """
    names = {name for path in paths for name in (path.name, path.stem)}
    series = {_remove_numbers(path.name.partition(".")[0]) for path in paths}
    for path in () if context.is_ignored("unread_files") else unread:
        is_in_series = _remove_numbers(path.name.partition(".")[0]) in series
        is_in_series &= bool(_get_format_suffix(path)) or path.suffix.lower() in _ARCHIVES
        if path.stem not in names and (is_in_series or _holds_steps(path, context)):
            yield Issue(
                "unread_files",
                f"{path} seems to be a part of the data, but has another format. Save it as the "
                f"others are, such as {paths[0].name}.",
            )


def _holds_steps(path: Path, context: ReadContext) -> bool:
    if _FORMATS.get(_get_format_suffix(path)) in ("csv", "arrow", "workbook"):
        with contextlib.suppress(UserError):
            return bool(read_path(path, ReadContext(context.columns, 1 << 30, keep=["all"])))
    return False
