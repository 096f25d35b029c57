"""A reward written as a weighted sum of columns, such as "sold - holding - 0.5*lost"."""

import functools
import re
from collections import defaultdict

from dt_jax.common.errors import UserError, suggest_alternative

CONSTANT = ""  # stands for the name of a term that has no column
MINUS = "-\N{MINUS SIGN}\N{EN DASH}"
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_SIGN = f"[{MINUS}+]"
_TIMES = "[*\N{MULTIPLICATION SIGN}]"


class NoSuchColumnError(UserError):
    """The expression names a missing column. One of several sources may lack rewards."""


def is_missing_column_error(error: BaseException | None) -> bool:
    while error and not isinstance(error, NoSuchColumnError):
        error = error.__cause__
    return error is not None


@functools.lru_cache(64)
def parse_weights(text: str, names: tuple[str, ...]) -> dict[str, float]:
    """Returns each column's weight. A name may contain spaces and signs, so the longest
    match wins.
    """
    by_case = {name.lower(): name for name in names} | {name: name for name in names}
    column = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True)))
    term = re.compile(
        rf"\s*(?P<sign>{_SIGN})?\s*(?:(?:(?P<before>{_NUMBER})\s*{_TIMES}\s*)?"
        rf"(?P<name>{column})(?:\s*{_TIMES}\s*(?P<after>{_NUMBER}))?|(?P<constant>{_NUMBER}))"
        rf"(?:\s*/\s*(?P<under>{_NUMBER}))?\s*(?={_SIGN}|$)",
        re.IGNORECASE,
    )
    weights: dict[str, float] = defaultdict(float)
    position = 0
    while position < len(text):
        if not (match := term.match(text, position)) or not float(match["under"] or 1):
            raise _create_parse_error(text, text[position:], names)
        weight = float(match["before"] or match["constant"] or 1) * float(match["after"] or 1)
        weight *= (1 if match["sign"] in (None, "+") else -1) / float(match["under"] or 1)
        name = match["name"] or CONSTANT
        weights[name and (by_case.get(name) or by_case[name.lower()])] += weight
        position = match.end()
    if set(weights) == {CONSTANT}:
        raise UserError(f"data.columns.rewards is {text!r}, which names no column.")
    return dict(weights)


def _create_parse_error(text: str, remainder: str, names: tuple[str, ...]) -> UserError:
    name_pattern = rf"\s*{_SIGN}?\s*(?:{_NUMBER}\s*{_TIMES}\s*)?([^\W\d][\w ./]*?)\s*"
    unknown = re.match(
        rf"{name_pattern}(?:{_TIMES}\s*{_NUMBER}\s*)?(?={_SIGN}|$)", remainder, re.IGNORECASE
    )
    if unknown and unknown[1].partition("/")[0].strip() not in names:
        return NoSuchColumnError(
            f"data.columns.rewards names {unknown[1]!r}, and no column matches. "
            + suggest_alternative(unknown[1], names)
        )
    return UserError(
        f"data.columns.rewards is {text!r}, which cannot be read from {remainder.strip()!r} on. It "
        "takes a column, or a weighted sum such as 'sold - holding - 0.5*lost'. For anything "
        "else, name a function with --config.data.reward=FILE.py:NAME."
    )
