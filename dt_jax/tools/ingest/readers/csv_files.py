"""Reads CSV files and spreadsheets as Arrow tables of text, and finds their header rows.

Text parses as fast as numbers do, and lets an error name an invalid cell without a second parse.
"""

import contextlib
import csv
import functools
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dt_jax.common.errors import UserError, translate_parse_errors
from dt_jax.data.memory_limit import check_memory_limit
from dt_jax.tools.ingest.parsing.categories import NUMBER
from dt_jax.tools.ingest.parsing.column_roles import count_known_names
from dt_jax.tools.ingest.parsing.layouts import detect_layout
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.readers import text_files

_SEPARATORS = ",;\t| "
_HEAD_LINES = 100  # searched for the header
_POINT = re.compile(r"(?<![\d.])(0\.\d|\d\.\d{4}|\d\.\d\d?(?![\d.]))")
_BATCH_BYTES = 1 << 22
_NO_VALUE = ["", "N/A", "n/a", "#N/A", "NULL", "null", "<NA>"]
# Those of the parsers and the decompressors.
_PARSE_ERRORS = (
    pa.ArrowException,
    csv.Error,
    OSError,
    EOFError,
    UnicodeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)


class Sheet(NamedTuple):
    """One file's table, or one sheet's."""

    name: str
    names: list[str]  # of all its columns
    table: Any  # those that are needed
    separator: str = ","


class _Header(NamedTuple):
    separator: str
    names: tuple[str, ...]
    rows: int  # down to the first of data; a row has several lines if a cell does
    lines: int


class CsvReader:
    """Reads files that usually share one header. `select_columns` filters a header's names."""

    def __init__(
        self, context: ReadContext, select_columns: Callable[[list[str]], list[str]]
    ) -> None:
        self._context, self._select_columns = context, select_columns
        self._headers: dict[str, _Header] = {}  # by its line, where that is the first

    def read_csv(self, path: Path) -> Iterator[Sheet]:
        with translate_parse_errors("CSV", *_PARSE_ERRORS):
            encoding = text_files.detect_encoding(path)
            with io.TextIOWrapper(text_files.open_decompressed(path), encoding, newline="") as text:
                head = [line.removeprefix("\ufeff") for line in itertools.islice(text, _HEAD_LINES)]
            is_compressed = path.suffix.lower() in text_files.COMPRESSION_SUFFIXES
            file = text_files.open_decompressed(path) if is_compressed else path
            with pa.input_stream(file, compression=None) as stream:
                stream = pa.transcoding_input_stream(stream, encoding, "utf_8")
                yield self._read_sheet(str(path), head, stream, path.stat().st_size)

    def read_workbook(self, path: Path) -> Iterator[Sheet]:
        """Yields each sheet that has the columns. Its cells are parsed like those of a CSV file."""
        from python_calamine import CalamineWorkbook

        check_memory_limit(0, 10 * path.stat().st_size)  # it is compressed
        with translate_parse_errors("a spreadsheet"), CalamineWorkbook.from_path(path) as book:
            texts = {name: io.StringIO(newline="") for name in book.sheet_names}
            for name, text in texts.items():
                rows = book.get_sheet_by_name(name, load_merged_cells=False).iter_rows()
                csv.writer(text).writerows(map(_format_cell, row) for row in rows)
        with translate_parse_errors("a spreadsheet", *_PARSE_ERRORS):
            heads = {
                name: text.getvalue().splitlines(True)[:_HEAD_LINES] for name, text in texts.items()
            }
            scores = {name: self._score_header(head) for name, head in heads.items() if head}
            selected = [
                name
                for name, score in scores.items()
                if score >= max(scores.values()) - 1 and (score or not any(scores.values()))
            ]
            if skipped := [name for name in scores if name not in selected]:
                self._context.notes.append(f"Skipped the sheets {', '.join(skipped)}.")
            for name in selected:
                content = texts[name].getvalue().encode()
                label = f"{path}, sheet {name}" if selected[1:] else str(path)
                yield self._read_sheet(label, heads[name], pa.BufferReader(content), len(content))

    def _list_numeric_columns(self, names: list[str]) -> list[str]:
        roles = self._context.get_roles(names) if not detect_layout(names).adapter else {}
        return [name for role, columns in roles.items() if role != "episode" for name in columns]

    def _score_header(self, head: Sequence[str]) -> int:
        return max(self._count_known_names(row) for row in csv.reader(head))

    def _count_known_names(self, cells: Sequence[str]) -> int:
        names = [cell.strip() for cell in cells if re.match(r"[\s#]*[^\W\d]", cell)]
        return count_known_names(names, self._context.columns) if names else 0

    def _read_sheet(self, name: str, head: list[str], file: Any, size: int) -> Sheet:
        if not any(line.strip() for line in head):
            return Sheet(name, [], None)
        header = self._headers.get(head[0]) or self._find_header(head)
        if header.lines == 1 and header.rows == 1 and not header.names[0].isdecimal():
            self._headers[head[0]] = header
        names, body = list(header.names), head[header.lines :]
        needed = self._select_columns(names)
        if not any(line.strip() for line in body) and len(head) < _HEAD_LINES:
            return Sheet(name, names, None)
        check_memory_limit(0, size * len(body) // len("".join(body)) * 8 * len(needed))
        # A quote that is not closed can hide rows in any column of text, needed or not.
        sample = csv.reader(body[:10], delimiter=header.separator, skipinitialspace=True)
        texts = {i for row in sample for i, cell in enumerate(row) if not NUMBER.fullmatch(cell)}
        position = {name: index for index, name in enumerate(names)}
        included = [
            str(i)
            for i in sorted({*(position[name] for name in needed), *texts} & {*range(len(names))})
        ]
        if header.separator == " ":  # columns may be aligned, and Arrow splits cells at each space
            file = pa.BufferReader(re.sub(rb"(?m)^ +| +(?= |\r?$)", b"", file.read()))
        batches = pa.csv.open_csv(
            file,
            pa.csv.ReadOptions(
                skip_rows=header.lines,
                column_names=list(map(str, range(len(names)))),
                block_size=_BATCH_BYTES,
            ),
            _create_parse_options(header.separator),
            pa.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(included, pa.string()),
                include_columns=included,
                null_values=_NO_VALUE,
                strings_can_be_null=True,
            ),
        )
        # If the first rows determine the decimal separator, numbers are cast during parsing.
        has_points = header.separator != ";" and _POINT.search("".join(body[:10]))
        numeric = {
            str(position[n])
            for n in self._list_numeric_columns(names)
            if has_points and position[n] not in texts
        }
        table = _concatenate_batches(batches, numeric if size > _BATCH_BYTES else set())
        if '"' in "".join(body) or len(head) == _HEAD_LINES:
            _check_quotes([table[str(index)] for index in texts if index < len(names)], header)
        table = pa.table({name: table[str(position[name])] for name in needed})
        try:
            table.validate(full=True)
        except pa.ArrowInvalid as error:
            raise UserError("It mixes text encodings. Save it as 'CSV UTF-8'.") from error
        return Sheet(name, names, table, header.separator)

    def _find_header(self, head: list[str]) -> _Header:
        """Returns the row and separator that give the most known names. Titles may precede it."""
        headers, head = [], [line.removeprefix("# ").replace(" \n", "\n") for line in head]
        is_spaced = not any(delimiter in head[-1] for delimiter in _SEPARATORS[:-1])
        for separator in _SEPARATORS if is_spaced else _SEPARATORS[:-1]:
            rows = csv.reader(head, delimiter=separator, skipinitialspace=True)
            for count, row in enumerate(rows, 1):
                names = tuple(
                    " ".join(cell.split()) if "\n" in cell else cell.strip() for cell in row
                )
                headers.append(_Header(separator, names, count, rows.line_num))
        widths = [
            (header.separator, len(header.names)) for header in headers if len(header.names) > 1
        ]
        common_shape = max(widths, key=widths.count, default=None)
        shaped = [
            header for header in headers if (header.separator, len(header.names)) == common_shape
        ]
        patterns = (self._context.columns.observations, self._context.columns.actions)
        is_by_number = all(re.fullmatch(r"[\d,\s]+", header) for header in patterns)
        best = max(
            shaped + headers,
            key=lambda header: 0 if is_by_number else self._count_known_names(header.names),
        )
        counts = [tuple(map(str, range(first, first + len(best.names)))) for first in (0, 1)]
        if any(map(NUMBER.fullmatch, best.names)) and best.names not in counts:
            if is_by_number:
                return _Header(best.separator, counts[0], best.rows - 1, best.lines - 1)
            if not self._count_known_names(best.names):
                raise UserError(
                    f"It seems to have no header, but {len(best.names)} columns. Add one, or name "
                    "them by their numbers from 0, as in --config.data.columns.observations=2,3 "
                    "--config.data.columns.actions=1."
                )
        for above in (
            header
            for header in headers
            if header.separator == best.separator and header.rows < best.rows
        ):
            numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in above.names)
            if len(above.names) == len(best.names) and numbers > len(best.names) / 2:
                raise UserError(
                    f"Line {above.lines} looks like a row of data, but it stands above the header "
                    f"in line {best.lines}. Move the header to the top."
                )
        if best.rows > 1:
            self._context.notes.append(f"Skipped {best.rows - 1} lines above the header.")
        return best


def _concatenate_batches(batches: Any, numeric: set[str]) -> Any:
    """Returns one table, with the columns `numeric` cast to floats where every cell is a number.

    The casts overlap with parsing, since a large file's text needs more memory than its numbers.
    """

    def cast_batch(batch: Any) -> list[Any]:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name in numeric:
            with contextlib.suppress(pa.ArrowInvalid):
                columns[name] = columns[name].cast(pa.float64())
        return list(columns.values())

    pending: list[Any] = []
    rows = 0
    with batches, ThreadPoolExecutor(pa.cpu_count()) as pool:
        for batch in batches:
            rows += len(batch)  # a compressed file's size is no bound
            check_memory_limit(rows, 8 * rows * batch.num_columns)
            pending.append(pool.submit(cast_batch, batch))
            wait(pending[-4:-3])  # which bounds the buffered text
    chunks_by_batch = [future.result() for future in pending]
    if not chunks_by_batch:
        return batches.schema.empty_table()
    columns = {}
    for name, chunks in zip(batches.schema.names, zip(*chunks_by_batch, strict=True), strict=True):
        is_mixed = len({chunk.type for chunk in chunks}) > 1
        columns[name] = pa.chunked_array(
            [c.cast(pa.string()) for c in chunks] if is_mixed else chunks
        )
    return pa.table(columns)


def _format_cell(value: Any) -> Any:
    """Writes an integral float as an integer, since a spreadsheet stores ids as floats too."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Cached forever: an Arrow thread that freed the handler while Python exits could abort the process.
@functools.cache
def _create_parse_options(separator: str) -> Any:
    def skip_if_blank(row: Any) -> str:
        is_blank = not row.text.strip(f' \t"`\x1a{separator}') or row.text.startswith("#")
        return "skip" if is_blank else "error"

    return pa.csv.ParseOptions(
        delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_if_blank
    )


def _check_quotes(columns: list[Any], header: _Header) -> None:
    """Raises an error for an unclosed quote, which merges the following rows into one cell."""
    for column in (text.cast(pa.binary()) for text in columns):
        for cell in column.filter(pc.match_substring(column, "\n")).to_pylist():
            later_lines = list(filter(bytes.strip, cell.splitlines()[1:]))
            separators = cell.count(header.separator.encode())
            if later_lines and separators >= (len(header.names) - 1) * len(later_lines):
                raise UserError(
                    "A cell opens a quote that it does not close, which would hide the rows after "
                    f"it: {cell[:80].decode(errors='replace')!r}. Close the quote, or delete it."
                )
