"""Any source as batches of episodes. Files and Minari's datasets are never read whole."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.config.settings import DataConfig
from dt_jax.data import disk_format
from dt_jax.tools.ingest import load, sources
from dt_jax.tools.ingest.batches import Batch, ResumeCursor, Unit, read_batches
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.readers import dqn_replay, file_discovery, minari_datasets, rl_unplugged
from dt_jax.tools.ingest.validation.duplicates import StepHistory

_SIZE_HINT = "Save it as several smaller files, or as HDF5 or Parquet, sorted by episode or time."


class BatchSource(NamedTuple):
    name: str
    paths: list[Path]  # whose change would make it another source
    iterate_batches: Callable[[ResumeCursor], Iterator[Batch]]


def open_sources(source: str, data: DataConfig, history: StepHistory) -> list[BatchSource]:
    """Their batches have the logged rewards, or none if `data.reward` is to replace them."""
    names = list(dict.fromkeys(sources.split_sources(source, data)))
    if len(names) == 1:
        return [_open_source(names[0], data, history)]

    def probe_source(name: str, own_data: DataConfig) -> BatchSource:
        with sources.translate_read_errors(name, _SIZE_HINT):
            for unit in _list_units(name, ReadContext.from_config(own_data))[1][:1]:
                next(iter(unit.read_groups()))  # which raises an error for a missing column
        return _open_source(name, own_data, history)

    results = [
        sources.read_with_own_keys(n, data, functools.partial(probe_source, n)) for n in names
    ]
    if all(errors := [error for _, error in results]) and not data.reward:
        raise UserError(str(errors[-1]))
    return [batch_source for batch_source, _ in results]


def _open_source(name: str, data: DataConfig, history: StepHistory) -> BatchSource:
    if disk_format.is_converted(name):
        raise UserError(f"{name} is converted already. Convert the files that it came from.")
    context = ReadContext.from_config(data, ignores_rewards=bool(data.reward), history=history)
    with sources.translate_read_errors(name, _SIZE_HINT):
        paths, units, metadata = _list_units(name, context)

    def iterate_batches(cursor: ResumeCursor) -> Iterator[Batch]:
        if not units and cursor.last[0] < 0:
            cursor.last = 0, 0
            yield load.read_as_logged(name, replace(data, reward="")), np.zeros(0, np.uint64)
        with sources.translate_read_errors(name, _SIZE_HINT):
            for episodes, hashes in read_batches(units, context, cursor):
                yield replace(episodes, **metadata), hashes

    return BatchSource(name, paths, iterate_batches)


def _list_units(name: str, context: ReadContext) -> tuple[list[Path], list[Unit], dict[str, Any]]:
    """Returns its files, its units unless it is read whole, and its environment's description."""
    if dataset := minari_datasets.find_dataset(name):
        return minari_datasets.list_units(dataset, context)
    path = Path(name).expanduser()
    is_named = name.partition(":")[0] in sources.PREFIXES
    if is_named or dqn_replay.find_replay_directory(path) or rl_unplugged.find_shards(path):
        return [], [], {}
    files = file_discovery.find_files(path, context)
    if files.file_format in file_discovery.TABLE_FORMATS:
        from dt_jax.tools.ingest.readers import tables  # Arrow is slow to import

        return files.paths, tables.list_units(*files, context), {}
    read = functools.partial(file_discovery.iterate_groups, files.file_format, context)
    return files.paths, [Unit(functools.partial(read, [p]), str(p)) for p in files.paths], {}
