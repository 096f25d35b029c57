"""Converts a table's columns to arrays. A cell is a number only if all of it parses as one."""

import contextlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dt_jax.common.errors import UserError
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.categories import NA_VALUES_HINT, NO_VALUE, WORD, TextColumn
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.readers.dates import DATE

_SAMPLE_SIZE = 200  # cells of a column that show how it is written
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "wahr": 1.0, "falsch": 0.0}
_EMPTY = (*NO_VALUE, "na", "none", "#div/0!", "#value!", "#ref!", "#num!", "-")
_OTHER_SEPARATOR = {".": ",", ",": "."}
HAS_NUMBER = re.compile(r"(?<![^\W\d])[-+]?[.,]?\d")
# Three digits after a separator may be thousands. Any other number of them cannot.
_DECIMAL = r"(^|[^\d.,])(0?M\d+|\d+M(\d\d?|\d{4,})|\d{4,}M\d+|\d{1,3}([^\dM]\d{3})+M\d+)($|[^\d.,])"
_UNIT = r"[^\s\d.,:+(-]"
_DECORATED = re.compile(
    rf"(?P<sign>[-+(]?)\s*(?P<before>{_UNIT}*)\s*(?P<digits>[-+]?[\d.,](?:[\d.,' ]*\d|\.)?"
    rf"(?:[eE][-+]?\d+)?)\s*(?P<after>(?:(?!\)){_UNIT}[^\d)]*?[23]?)?)\s*(?P<end>[-)]?)"
)


def is_text(column: Any) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _get_first_cells(text: Any) -> list[str]:
    return (
        text[:_SAMPLE_SIZE].drop_null().to_pylist() or text.drop_null()[:_SAMPLE_SIZE].to_pylist()
    )


def _find_first_match(text: Any, pattern: str) -> str | None:
    row = pc.index(pc.match_substring_regex(text, pattern), True).as_py()
    return text[row].as_py() if row >= 0 else None


def _infer_separator(texts: list[Any]) -> str | None:
    for decimal in ".,":
        pattern = r"^[^\[]*?" + _DECIMAL.replace("M", f"\\{decimal}")
        if any(_find_first_match(text, pattern) for text in texts):
            return decimal
    return None


def find_decimal_separator(
    columns: Mapping[str, Any], delimiter: str, context: ReadContext
) -> tuple[str, bool]:
    """Returns the decimal separator, and whether `data.mend` declared a thousands separator."""
    if any(pa.types.is_floating(column.type) for column in columns.values()):
        return ".", False
    texts = {name: column for name, column in columns.items() if is_text(column)}
    texts = {
        name: text
        for name, text in texts.items()
        if any(map(HAS_NUMBER.search, _get_first_cells(text)))
    }
    heads = [text[:_SAMPLE_SIZE] for text in texts.values()]
    if decimal := _infer_separator(heads) or _infer_separator(list(texts.values())):
        return decimal, False
    for name, text in texts.items():
        cell = _find_first_match(text, r"^\s*[-+]?[1-9]\d?\d?[.,]\d\d\d\s*$")
        if cell and "." in cell and delimiter != ";":
            # Whatever prints 950 without decimals would not print 1.200 with its zeros.
            cell = _find_first_match(text, r"^[-+]?\d+$") and _find_first_match(
                text, r"^[-+]?[1-9]\d?\d?\.\d\d0$"
            )
        if cell:
            decimal = "." if "." in cell else ","
            message = (
                f"Column {name!r} holds {cell!r}, which is ambiguous: {decimal!r} may be decimal."
            )
            has_thousands = context.resolve_issue(Issue("decimals", message))
            return _OTHER_SEPARATOR[decimal] if has_thousands else decimal, has_thousands
    return ".", False


def as_plain_numbers(text: Any, decimal: str) -> np.ndarray | None:
    """Returns floats [N] if Arrow can parse every cell, and otherwise None."""
    head = _get_first_cells(text)
    number = re.compile(rf"\s*[-+]?(\d+[{decimal}]?\d*|[{decimal}]\d+)([eE][-+]?\d+)?\s*", re.ASCII)
    if not all(map(number.fullmatch, head)):
        return None
    if any(cell != cell.strip() for cell in head):
        text = pc.utf8_trim_whitespace(text)
    if decimal == ",":  # a point would then separate the thousands, or be invalid
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    with contextlib.suppress(pa.ArrowInvalid):
        return text.cast(pa.float64()).to_numpy()
    return None


def as_text(column: Any) -> TextColumn:
    """Returns the column as categories, without the whitespace around each cell."""
    encoded = column.dictionary_encode().combine_chunks()
    names = [str(value).strip() for value in encoded.dictionary.to_pylist()]
    distinct = {name: code for code, name in enumerate(dict.fromkeys(filter(None, names)))}
    codes = np.array([*(distinct.get(name, -1) for name in names), -1], np.int32)
    return TextColumn(codes[encoded.indices.fill_null(-1).to_numpy()], list(distinct))


def are_flags(text: TextColumn) -> bool:
    return {name.lower() for name in text.names} <= {*_FLAGS, "0", "1", "0.0", "1.0", *NO_VALUE}


def as_numbers(
    text: TextColumn, name: str, decimal: str, is_grouped: bool, locate_row: Callable[[int], str]
) -> np.ndarray:
    """Parses formatted numbers, such as "1,234.5", "(2.5)", "$3" or "12 kg", to floats [N].

    A unit is ignored only if every cell has the same one. An empty cell is NaN.
    """
    if are_flags(text):
        numbers = [
            _FLAGS.get(c, float(c) if c[0] in "01" else np.nan) for c in map(str.lower, text.names)
        ]
        return np.array([*numbers, np.nan])[text.codes]
    cells = [unicodedata.normalize("NFKC", re.sub(r"(?<=\d)[²³]", "?!", c)) for c in text.names]
    cells = [cell.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-") for cell in cells]
    decimal = _infer_separator([pa.array(cells, pa.string())]) or decimal
    matches = list(map(_DECORATED.fullmatch, cells))
    units = [match and (match["before"], match["after"]) for match in matches]
    unit = max(counts := Counter(filter(None, units)), key=counts.__getitem__, default=None)
    point, group = re.escape(decimal), f"[{_OTHER_SEPARATOR[decimal]}' ]"
    ungrouped = re.compile(rf"[-+]?(\d+{point}?\d*|{point}\d+)([eE][-+]?\d+)?")
    grouped = re.compile(rf"[-+]?[1-9]\d?\d?({group}\d{{3}})+({point}\d*)?")
    # A lone 1,200 among numbers with a point may be a typo for 1.200.
    grouped_cells = [m["digits"] for m in matches if m and grouped.fullmatch(m["digits"])]
    is_grouped |= len(grouped_cells) > 2 or any(
        len(re.findall(r"[.,]", value)) != 1 or " " in value for value in grouped_cells
    )
    values = np.full(len(cells) + 1, np.nan)
    for code, (cell, match) in enumerate(zip(cells, matches, strict=True)):
        if cell.lower().lstrip("-+") in ("inf", "infinity"):
            values[code] = float(cell)
        elif match and units[code] == unit and match["sign"] + match["end"] in ("", "+", "-", "()"):
            digits = match["digits"]
            is_negative = bool(match["end"]) or match["sign"] == "-"
            if ungrouped.fullmatch(digits) or (is_grouped and grouped.fullmatch(digits)):
                number = float(re.sub(group, "", digits).replace(",", "."))
                values[code] = -abs(number) if is_negative else number
        if np.isnan(values[code]) and cell.lower() not in _EMPTY:
            row = int((text.codes == code).argmax())
            raise UserError(
                f"Column {name!r} holds {text.names[code][:60]!r} in {locate_row(row)}, which "
                f"{_explain_invalid_cell(cell, decimal)}."
                + NA_VALUES_HINT
                * (not HAS_NUMBER.search(cell))
            )
    return values[text.codes]


def _explain_invalid_cell(cell: str, decimal: str) -> str:
    if DATE.match(cell) or re.match(r"\d\d?:\d\d", cell):
        return "is a date or a time. Only the column that data.columns.time names may hold those"
    if _OTHER_SEPARATOR[decimal] in cell:
        separator_name = "comma" if decimal == "," else "point"
        return (
            f"is not a number with a decimal {separator_name} and no other separator, like the "
            "others"
        )
    return "is not a number like the others"


def are_lists(text: Any, *, is_vector: bool) -> bool:
    """Whether the cells are lists. (2.5) and (1,200) are negative amounts, not tuples."""
    # A first cell such as "[m3/h]" is a unit.
    if not (head := _get_first_cells(text)) or not re.match(
        r"\s*[\[(][\[(\s]*([-+.\d]|nan|inf)", head[0]
    ):
        return False
    amount = re.compile(r"\s*\([\d.]+(,\d+)?(\.\d+)?\)\s*")
    tuples = is_vector and "," in head[0] and all(cell.lstrip().startswith("(") for cell in head)
    three_digits = all(amount.fullmatch(cell) and re.search(r",\d{3}\b", cell) for cell in head)
    return head[0].lstrip().startswith("[") or (tuples and not three_digits)


def as_lists(text: Any, name: str, locate_row: Callable[[int], str]) -> Any:
    """Parses cells such as "[1, 2]", "(1, 2)" or "[1. 2.]"."""
    inner = pc.ascii_trim_whitespace(pc.replace_substring_regex(text, r"[][(),]", " "))
    number = r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|inf)"
    is_invalid = pc.or_(
        pc.invert(pc.match_substring_regex(inner, rf"^({number}\s*)+$", ignore_case=True)),
        # Decimal commas, an empty item, or a bracket that is not closed.
        pc.match_substring_regex(text, r"\d,\d+(\s+|;\s*)[-+]?\d|,\s*,|^\s*[^[(\s]|[^])\s]\s*$"),
    )
    if (row := pc.index(is_invalid, True).as_py()) >= 0:
        cell = text[row].as_py()[:60]
        raise UserError(
            f"Column {name!r} holds {cell!r} in {locate_row(row)}, which is no list of numbers."
        )
    if re.match(r"\s*\[\s*\[[^]]*\],", _get_first_cells(text)[0]):  # as of a whole episode's steps
        return as_array(pa.array([cell and json.loads(cell) for cell in text.to_pylist()]))
    return as_array(pc.ascii_split_whitespace(inner).cast(pa.list_(pa.float64())))


def as_array(column: Any) -> Any:
    """Converts a typed column to floats [N, ...], with NaN for null, or to a list of N items."""
    if pa.types.is_nested(column.type):
        sizes = pc.list_value_length(column).fill_null(-1).to_numpy(False)
        inner, filled = as_array(pc.list_flatten(column)), sizes[sizes >= 0]
        if isinstance(inner, list) or not len(filled) or np.ptp(filled):
            edges = np.cumsum(sizes.clip(0))
            return [
                inner[end - size : end] if size >= 0 else None
                for size, end in zip(sizes, edges, strict=True)
            ]
        block = inner.reshape(len(filled), filled[0], *[-1] * (inner.ndim > 1))
        if len(filled) < len(sizes):
            block, present = np.full((len(sizes), *block.shape[1:]), np.nan, block.dtype), block
            block[sizes >= 0] = present
        return block
    if is_text(column) or pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        return column.to_pylist()
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int64() if column.type.bit_width == 64 else pa.int32())
    dtype = pa.float32() if column.type == pa.float32() else pa.float64()
    return column.cast(dtype, safe=False).to_numpy(False)


def are_mostly_numbers(text: TextColumn) -> bool:
    """Whether at least half of the cells are numbers, so that text is invalid, not a category."""
    numbers = text.match_cells(lambda cell: HAS_NUMBER.search(cell) and not WORD.match(cell)).sum()
    return bool(2 * numbers >= (text.codes >= 0).sum())
