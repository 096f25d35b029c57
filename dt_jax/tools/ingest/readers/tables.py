"""Reads tables of any format with Arrow. The files of one source form one log."""

import functools
import itertools
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

from dt_jax.common.errors import (
    UserError,
    describe_error,
    prefix_errors,
    translate_field_errors,
    translate_parse_errors,
)
from dt_jax.common.formatting import format_names
from dt_jax.data.memory_limit import check_memory_limit
from dt_jax.tools.ingest import batches
from dt_jax.tools.ingest.batches import Unit
from dt_jax.tools.ingest.parsing.array_groups import ArrayGroup
from dt_jax.tools.ingest.parsing.column_roles import list_used_names
from dt_jax.tools.ingest.parsing.layouts import detect_layout
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.readers import csv_files
from dt_jax.tools.ingest.readers.csv_files import Sheet
from dt_jax.tools.ingest.readers.table_columns import TableColumns


def read_groups(
    file_format: str,
    paths: Sequence[Path],
    ignored: Sequence[str],
    context: ReadContext,
    row_groups: range | None = None,
) -> Iterator[list[ArrayGroup]]:
    """Yields the groups of a `FileSet`. Of Parquet, it can read only some `row_groups`."""
    first_names: list[str] = []

    def select_columns(names: list[str]) -> list[str]:
        needed_names = _list_needed_columns(names, context)
        first_names[:] = first_names or needed_names
        if missing := sorted(set(first_names) - set(names)):
            raise UserError(f"It lacks {format_names(missing)}, which the first file has.")
        return first_names

    csv_reader, sheets, size = csv_files.CsvReader(context, select_columns), [], 0
    readers: dict[str, Callable[[Path], Iterator[Sheet]]] = {
        "csv": csv_reader.read_csv,
        "workbook": csv_reader.read_workbook,
        "arrow": lambda path: _read_arrow_file(path, select_columns),
        "parquet": lambda path: _read_parquet(path, select_columns, ignored, size, row_groups),
    }
    for path in paths:
        with prefix_errors(f"In {path}" * (len(paths) > 1)):
            for sheet in readers[file_format](path):
                sheets.append(sheet)
                size += 8 * len(first_names) * len(sheet.table or ())
                check_memory_limit(0, size)
    if empty := [sheet.name for sheet in sheets if not sheet.table]:
        if len(empty) == len(sheets):
            raise UserError("It holds no steps." if first_names else "It is empty.")
        context.notes.append(f"These files hold no rows: {format_names(empty)}.")
    is_only_sheet = len(sheets) == 1
    # Files with one separator are assumed to share their decimal separator.
    filled = (sheet for sheet in sheets if sheet.table)
    groups = [
        list(group) for _, group in itertools.groupby(filled, operator.attrgetter("separator"))
    ]
    del sheets, sheet
    while groups:
        yield _to_groups(groups.pop(0), context, is_only_sheet=is_only_sheet)


def _list_needed_columns(names: list[str], context: ReadContext) -> list[str]:
    is_packed = detect_layout(names).adapter is not None  # then the roles are not yet known
    return list(dict.fromkeys(names)) if is_packed else list_used_names(context.get_roles(names))


def _to_groups(
    sheets: list[Sheet], context: ReadContext, *, is_only_sheet: bool
) -> list[ArrayGroup]:
    try:
        groups = TableColumns(sheets, context, is_only_sheet=is_only_sheet).to_groups()
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise UserError(
            f"A column has an unsupported type, or several types ({describe_error(error)})."
        ) from error
    pa.default_memory_pool().release_unused()
    return groups


def read_arrow_object(source: Any, context: ReadContext) -> list[ArrayGroup]:
    """Returns the groups of a table in memory, such as a data frame of Polars."""
    table = _flatten_structs(pa.table(source))
    names = table.column_names
    sheet = Sheet("", names, table.select(_list_needed_columns(names, context)))
    return _to_groups([sheet], context, is_only_sheet=True)


def list_units(
    file_format: str, paths: Sequence[Path], ignored: Sequence[str], context: ReadContext
) -> list[Unit]:
    """Returns units of several small files, or of some row groups of a large Parquet file."""
    units, max_bytes = [], batches.BATCH_BYTES // 4
    for indices in _group_by_size([path.stat().st_size for path in paths], max_bytes):
        unit_paths, name = paths[indices.start : indices.stop], str(paths[indices.start])
        read = functools.partial(read_groups, file_format, unit_paths, ignored, context)
        if file_format != "parquet" or len(unit_paths) > 1:
            units.append(Unit(read, name))
            continue
        with prefix_errors(f"In {name}"), translate_parse_errors("Parquet"):
            metadata = pa.parquet.read_metadata(name)
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        for selected in _group_by_size(
            [8 * group.num_rows * group.num_columns + group.total_byte_size for group in groups],
            2 * max_bytes,
        ):
            first_row = sum(group.num_rows for group in groups[: selected.start])
            units.append(Unit(functools.partial(read, selected), name, first_row))
    return units


def _group_by_size(sizes: Sequence[int], max_bytes: int) -> Iterator[range]:
    """Yields ranges of consecutive items that total at most `max_bytes`, or one larger item."""
    first, total = 0, 0
    for index, size in enumerate(sizes):
        if total and total + size > max_bytes:
            yield range(first, index)
            first, total = index, 0
        total += size
    yield range(first, len(sizes))


def _read_parquet(
    path: Path, select_columns: Any, ignored: Sequence[str], size: int, row_groups: range | None
) -> Iterator[Sheet]:
    with (
        translate_parse_errors("Parquet", pa.ArrowException, OSError, UnicodeError),
        pa.parquet.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file,
    ):
        top_names = [name for name in file.schema_arrow.names if name not in ignored]
        names = _flatten_structs(file.schema_arrow.empty_table().select(top_names)).column_names
        used = select_columns(names)
        roots = {
            name[:end]
            for name in used
            for end, character in enumerate(f"{name}/")
            if character == "/"
        }
        indices = row_groups or range(file.num_row_groups)
        groups = list(map(file.metadata.row_group, indices))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        selected = [top_name for top_name in top_names if top_name in roots]
        stems = {top_name.partition(".")[0] for top_name in selected}
        counts = (c.num_values for c in chunks if c.path_in_schema.partition(".")[0] in stems)
        check_memory_limit(sum(group.num_rows for group in groups), size + 4 * sum(counts))
        yield Sheet(
            str(path), names, _flatten_structs(file.read_row_groups(indices, selected)).select(used)
        )


def _read_arrow_file(path: Path, select_columns: Any) -> Iterator[Sheet]:
    check_memory_limit(0, path.stat().st_size)
    with translate_parse_errors("Arrow or Feather"), path.open("rb") as file:
        is_stream = file.read(4) == b"\xff" * 4
        table = pa.ipc.open_stream(path).read_all() if is_stream else pa.feather.read_table(path)
        table.validate(full=True)  # Feather has no checksum, and Arrow trusts its offsets
    table = _flatten_structs(table)
    yield Sheet(str(path), table.column_names, table.select(select_columns(table.column_names)))


def _flatten_structs(table: Any) -> Any:
    """Replaces each struct by its members, as columns such as "observation/goal"."""
    columns: dict[str, Any] = {}
    members: dict[str, Any] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        column = _decode_column(column)
        if not pa.types.is_struct(column.type):
            columns[name] = column
            continue
        inner = dict(zip(column.type.names, column.flatten(), strict=True))
        if inner.keys() == {"bytes", "path"}:  # as Hugging Face stores an image
            columns[name] = inner["bytes"]
        else:
            members |= {f"{name}/{member}": inner[member] for member in sorted(inner)}
    return _flatten_structs(pa.table(columns | members)) if members else pa.table(columns)


def _decode_column(column: Any) -> Any:
    """Returns `column` without dictionary encoding or views, which few Arrow functions accept."""
    if isinstance(column.type, pa.BaseExtensionType):
        return column.cast(column.type.storage_type)
    plain_types = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    if pa.types.is_dictionary(column.type):
        value_type = plain_types.get(column.type.value_type, column.type.value_type)
        return column.cast(pa.dictionary(column.type.index_type, value_type)).cast(value_type)
    return column.cast(plain_types[column.type]) if column.type in plain_types else column


def list_lerobot_files(directory: Path, context: ReadContext) -> tuple[list[Path], list[str]]:
    """Returns a LeRobot dataset's Parquet files, and the columns that refer to videos."""
    with translate_parse_errors("LeRobot's meta/info.json"):
        info = json.loads((directory / "meta/info.json").read_bytes())
    with translate_field_errors("meta/info.json"):
        cameras = [
            name for name, feature in info["features"].items() if feature["dtype"] == "video"
        ]
        declared = info["total_frames"]
    if not (paths := sorted(directory.glob("data/**/*.parquet"))):
        raise UserError(
            "It is a LeRobot dataset with no Parquet file under data/. Download it again."
        )
    note = f"Its videos were not read, so a policy will not see {format_names(cameras)}."
    context.notes += [note] * bool(cameras)
    with translate_parse_errors("Parquet"):
        rows = sum(pa.parquet.read_metadata(path).num_rows for path in paths)
    if rows != declared:
        raise UserError(
            f"It has {rows:,} of the {declared:,} frames that it lists. Download it again."
        )
    return paths, cameras
