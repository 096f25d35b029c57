"""Parses columns of dates and times, in ISO 8601 or a regional format."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dt_jax.common.errors import UserError

DATE = re.compile(r"(\d{1,4}[-/. ](\d\d?|[a-z]{3,9})[-/. ]|[a-z]{3,9}\.? \d\d?,? )\d{1,4}", re.I)
HOUR = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?")
_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d(:?\d\d(:?\d\d(\.\d{1,9})?)?)?(Z|[-+]\d\d(:?\d\d)?)?)?$"
_COMPONENTS = (
    r"^(?P<day>\w+[-/. ]+\w+[-/., ]+\d+)\.?[T, ]*"
    r"(?P<hour>\d\d?:\d\d(?::\d\d)?)?(?:[.,](?P<fraction>\d+))? ?(?P<half>[AaPp][Mm])?$"
)
# Each date format, and its pattern once its separators are hyphens.
_DATE_FORMATS = {"%Y-%m-%d": r"^\d{4}-"} | {
    order.replace("Y", year): rf"^\w\w?[^\d-]*-\w+-\d{{{digits}}}$"
    for year, digits in (("Y", 4), ("y", 2))
    for order in ("%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%b-%d-%Y")
}
_DATE_FORMATS["%y-%m-%d"] = r"^\d\d-\d\d-\d\d$"


def parse_dates(values: Any, name: str) -> np.ndarray:
    """Converts text, or Python or NumPy dates, to datetime64 [N], in UTC if they name a zone."""
    if not isinstance(values, pa.Array):
        if (values := np.ravel(values)).dtype.kind == "M":
            return values.astype("datetime64[ns]")
        texts = (str(value) if value is not None and value == value else None for value in values)
        values = pa.array(texts, pa.string())
    distinct = pc.utf8_trim_whitespace(values).dictionary_encode()
    text = distinct.dictionary

    def create_error(cells: Any, reason: str) -> UserError:
        code = pc.index(cells, True).as_py()
        row = pc.index(distinct.indices, code).as_py()
        return UserError(
            f"Column {name!r} holds {text[code].as_py()[:60]!r} in data row {row + 1}, {reason}. "
            "Write them all as 2024-01-31 10:00:00."
        )

    if pc.all(pc.match_substring_regex(text, _ISO)).as_py():
        has_zone = pc.match_substring_regex(text, r":.*(Z|[-+]\d\d(:?\d\d)?)$")
        if pc.any(has_zone).as_py() and not pc.all(has_zone).as_py():
            raise create_error(pc.invert(has_zone), "which names no time zone, though others do")
        zone = "UTC" if pc.any(has_zone).as_py() else None
        return text.cast(pa.timestamp("ns", zone)).take(distinct.indices).to_numpy(False)
    attempts = _parse_each_format(text)
    if not (candidates := [value for value in attempts if not np.isnat(value).any()]):
        best = min(attempts, key=lambda value: np.isnat(value).sum())
        raise create_error(pa.array(np.isnat(best)), "which is no date in the form of the others")
    # Days that follow each other would be months or years apart if they were read another way.
    closest, *others = sorted(candidates, key=np.ptp)
    for other in others:
        is_reordered = (np.diff(other[closest.argsort()]) < np.timedelta64(0, "ns")).any()
        if np.ptp(other) < 5 * np.ptp(closest) and is_reordered:
            reason = "whose order depends on whether the day or the month comes first"
            raise create_error(pa.array(other != closest), reason)
    return pa.array(closest).take(distinct.indices).to_numpy(False)


def to_seconds(hours: list[str], rows: np.ndarray) -> np.ndarray:
    """Returns `hours[rows]` in seconds. A time that goes back by half a day has passed midnight."""
    parts = (zip(hour.split(":"), (3600, 60, 1), strict=False) for hour in hours)
    clock = np.array(
        [*(sum(float(part) * unit for part, unit in value) for value in parts), np.nan]
    )
    return clock[rows] + 86_400 * np.cumsum(np.diff(clock[rows], prepend=0) < -43_200)


def _parse_each_format(text: Any) -> list[np.ndarray]:
    """Returns one parse for each date format, with NaT where a cell does not match it."""
    day, hour, fraction, half = pc.extract_regex(text, _COMPONENTS).flatten()
    day = pc.replace_substring_regex(day, "[-/., ]+", "-")
    hour = pc.binary_join_element_wise(pc.if_else(pc.equal(hour, ""), "0:00", hour), half, "")
    time_formats = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p")
    hour = pc.coalesce(
        *(pc.strptime(hour, time_format, "s", error_is_null=True) for time_format in time_formats)
    )
    hour = hour.to_numpy(False)
    seconds = pc.binary_join_element_wise("0.", fraction, "0", "").cast(pa.float64()).fill_null(0)
    offset = hour - hour.astype("M8[D]") + (1e9 * seconds.to_numpy()).round().astype("m8[ns]")
    days = (
        pc.strptime(
            pc.if_else(pc.match_substring_regex(day, pattern), day, None), time_format, "s", True
        )
        for time_format, pattern in _DATE_FORMATS.items()
    )
    return [value.to_numpy(False) + offset for value in days]
