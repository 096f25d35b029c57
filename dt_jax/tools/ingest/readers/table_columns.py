"""From the Arrow tables of one log to arrays. A column is parsed as a whole, across the files."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from dt_jax.common.errors import UserError
from dt_jax.data.column_names import VECTOR_ROLES
from dt_jax.tools.ingest.parsing.array_groups import ArrayGroup, from_arrays
from dt_jax.tools.ingest.parsing.categories import (
    TextColumn,
    are_labels,
    are_words,
    clear_na_values,
)
from dt_jax.tools.ingest.parsing.column_roles import WEAK_ROLES
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.readers import cell_parsing, dates
from dt_jax.tools.ingest.readers.csv_files import Sheet
from dt_jax.tools.ingest.validation.extra_rows import TOTAL


class TableColumns:
    """The needed columns of some sheets, concatenated. It empties `sheets`, to free
    their memory.
    """

    def __init__(self, sheets: list[Sheet], context: ReadContext, *, is_only_sheet: bool) -> None:
        self._context, self._names, self._separator = context, sheets[0].names, sheets[0].separator
        self._files = ["" if is_only_sheet else sheet.name for sheet in sheets]
        self._starts = np.cumsum([0, *(len(sheet.table) for sheet in sheets)])
        tables = [sheet.table for sheet in sheets]
        # A column that is text in any file is text in all.
        texts = {f.name for table in tables for f in table.schema if cell_parsing.is_text(f)}
        for index, table in enumerate(tables):
            fields = [f.with_type(pa.string()) if f.name in texts else f for f in table.schema]
            tables[index] = table if list(table.schema) == fields else table.cast(pa.schema(fields))
        table = pa.concat_tables(tables, promote_options="permissive")
        self._columns = dict(zip(table.column_names, table.columns, strict=True))
        sheets.clear()
        self._roles: dict[str, str] = {}
        with contextlib.suppress(UserError):  # a layout may have yet to unpack them
            roles = context.get_roles(self._names).items()
            self._roles = {name: role for role, names in reversed(roles) for name in names}

    def to_groups(self) -> list[ArrayGroup]:
        names, roles = list(self._columns), self._roles
        self._decimal_separator, self._has_thousands = cell_parsing.find_decimal_separator(
            {n: c for n, c in self._columns.items() if roles.get(n) not in ("episode", "time")},
            self._separator,
            self._context,
        )
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            arrays = dict(zip(names, pool.map(self._convert_column, names), strict=True))
        if (is_skipped := self._find_non_data_rows(arrays)).any():
            self._context.notes.append(
                f"Skipped {is_skipped.sum():,} rows that are empty, or that hold names, units or "
                f"totals. The first is {self._locate_row(is_skipped.argmax())}."
            )
            arrays = {name: _drop_rows(values, is_skipped) for name, values in arrays.items()}
            self._starts -= np.cumulative_sum(is_skipped, include_initial=True)[self._starts]
        for name in [name for name, values in arrays.items() if isinstance(values, TextColumn)]:
            try:
                arrays[name] = self._parse_text(arrays[name], name)
            except UserError:
                if roles.get(name, WEAK_ROLES[0]) not in WEAK_ROLES:
                    raise
        files = list(zip(self._files, self._starts.tolist(), strict=False))
        groups = from_arrays(dict.fromkeys(self._names, ()) | arrays, self._context, "log")
        return [group._replace(files=files) if group.kind == "log" else group for group in groups]

    def _locate_row(self, row: Any) -> str:
        index = np.searchsorted(self._starts, row, side="right") - 1
        name = self._files[index]
        return f"data row {row - self._starts[index] + 1}" + (name and f" of {name}")

    def _convert_column(self, name: str) -> Any:
        """Returns an array if Arrow can make one, and otherwise the column's text."""
        column, role = self._columns.pop(name), self._roles.get(name)
        if role == "episode" and not pa.types.is_nested(column.type):
            return cell_parsing.as_text(column)
        if role == "time" and (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
            return column.to_numpy().astype("datetime64[ns]")
        if not cell_parsing.is_text(column):
            return cell_parsing.as_array(column) if role or not pa.types.is_map(column.type) else ()
        if role and cell_parsing.are_lists(column, is_vector=role in VECTOR_ROLES):
            return cell_parsing.as_lists(column, name, self._locate_row)
        numbers = cell_parsing.as_plain_numbers(column, self._decimal_separator)
        return cell_parsing.as_text(column) if numbers is None else numbers

    def _find_non_data_rows(self, arrays: dict[str, Any]) -> np.ndarray:
        """Returns a mask [N] of the rows that cannot be steps."""
        is_skipped = np.zeros(self._starts[-1], bool)
        used = {name: values for name, values in arrays.items() if name in self._roles}
        if not used or any(isinstance(values, list) for values in used.values()):
            return is_skipped
        texts = {name: values for name, values in used.items() if isinstance(values, TextColumn)}
        numeric_texts = {
            name: text
            for name, text in texts.items()
            if self._roles[name] != "episode" and cell_parsing.are_mostly_numbers(text)
        }
        rows = np.arange(len(is_skipped))  # those with no number
        for values in (values for name, values in used.items() if name not in texts):
            rows = rows[np.isnan(values[rows]).all(axis=tuple(range(1, values.ndim)))]
        for text in texts.values() if len(rows) else ():
            rows = rows[~text[rows].match_cells(lambda cell: cell[0].isdigit())]
        for row in rows:
            is_header = all(text[row].lower() in ("", n.lower()) for n, text in texts.items())
            units = [text[row] for text in numeric_texts.values() if text[row]]
            has_units = row in self._starts and not any(map(cell_parsing.HAS_NUMBER.search, units))
            is_skipped[row] = is_header or (units and has_units)
        return is_skipped | self._find_total_rows(used, texts, numeric_texts)

    def _find_total_rows(
        self, used: dict[str, Any], texts: dict[str, TextColumn], numeric_texts: dict[str, Any]
    ) -> np.ndarray:
        """A total has its label in place of a number, or as its id beside an empty clock."""
        is_total = np.zeros(self._starts[-1], bool)
        clocks = [values for name, values in used.items() if self._roles[name] in ("step", "time")]
        for name, text in texts.items():
            is_label = text.match_cells(TOTAL.fullmatch)
            if self._roles[name] == "episode":
                for clock in clocks:
                    is_empty = clock.codes < 0 if isinstance(clock, TextColumn) else np.isnan(clock)
                    is_total |= is_label & is_empty.reshape(len(clock), -1)[:, 0]
            elif (
                self._roles[name] in ("step", "time")
                or name in numeric_texts.keys() & self._names[:1]
            ):
                is_total |= is_label
        return is_total & (not self._context.is_ignored("totals"))

    def _parse_text(self, text: TextColumn, name: str) -> Any:
        if (role := self._roles.get(name)) in ("episode", None):
            return text
        if role == "time" and text.names and dates.DATE.match(text.names[0]):
            codes = pa.array(text.codes, mask=text.codes < 0)
            return dates.parse_dates(pa.array(text.names).take(codes), name)
        if role == "time" and text.names and all(map(dates.HOUR.fullmatch, text.names)):
            return dates.to_seconds(text.names, text.codes)
        if self._context.na_values:
            text = clear_na_values(text, self._context.na_values)
        may_be_categories = role in VECTOR_ROLES and not cell_parsing.are_flags(text)
        if (
            may_be_categories
            and are_words(text.names)
            and not cell_parsing.are_mostly_numbers(text)
        ):
            return text
        number_format = self._decimal_separator, self._has_thousands
        try:
            return cell_parsing.as_numbers(text, name, *number_format, self._locate_row)
        except UserError:
            if may_be_categories and are_labels(text.names) and 2 * len(text.names) <= len(text):
                return text
            raise


def _drop_rows(values: Any, mask: np.ndarray) -> Any:
    if isinstance(values, TextColumn):
        return values[~mask].compact()
    return (
        values[~mask] if isinstance(values, np.ndarray) else list(itertools.compress(values, ~mask))
    )
