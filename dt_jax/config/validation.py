"""The types of config values, and their parsing and validation."""

import json
import math
import numbers
import os
import types
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from dt_jax.common.errors import UserError, suggest_alternative


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    description: str


Integer = Annotated[int, Range(-(2**31), 2**31 - 1, "a whole number")]
Count = Annotated[int, Range(0, 2**31 - 1, "an integer, 0 or more")]
Size = Annotated[int, Range(1, 2**31 - 1, "an integer, 1 or more")]
Seed = Annotated[int, Range(0, 2**32 - 1, "an integer from 0 to 4294967295")]
Number = Annotated[float, Range(-1e30, 1e30, "a finite number")]
NonNegative = Annotated[float, Range(0, 1e30, "a number, 0 or more")]
Positive = Annotated[float, Range(1e-30, 1e30, "a number above 0")]
Percent = Annotated[float, Range(0, 100, "a number from 0 to 100")]
Fraction = Annotated[float, Range(0, math.nextafter(1, 0), "a number from 0 to below 1")]
JsonObject = Annotated[str, "json"]
NumberList = Annotated[str, "numbers"]  # comma-separated, which may be infinite


def parse_value(key: str, value: Any, value_type: Any) -> Any:
    """Converts `value`, which may be a command-line string, to `value_type`."""
    value_type = {int: Integer, float: Number}.get(value_type, value_type)
    origin, options = typing.get_origin(value_type), typing.get_args(value_type)
    text = str(value).strip().lower()
    if origin in (typing.Union, types.UnionType):
        inner_type = next(option for option in options if option is not type(None))
        return None if text in ("none", "null", "") else parse_value(key, value, inner_type)
    if origin is Literal:
        spellings = {str(option).lower(): option for option in options}
        if text not in spellings:
            raise UserError(f"{key}={value!r} is invalid. {suggest_alternative(text, spellings)}")
        return spellings[text]
    if value_type is bool:
        if text not in ("true", "false", "1", "0"):
            raise UserError(f"{key} must be true or false, not {value!r}.")
        return text in ("true", "1")
    if value_type is str:
        if not isinstance(value, str | os.PathLike | None):
            raise UserError(f"{key} must be a string, not {value!r}.")
        return os.fspath(value or "")
    if value_type == JsonObject:
        return _normalize_json_object(key, parse_value(key, value, str))
    if value_type == NumberList:
        return _normalize_number_list(key, value)
    if origin is not Annotated:
        raise UserError(
            f"{key} has the type {value_type}. A setting is an int, float, bool or str."
        )

    number_type, value_range = options
    try:
        number = float(value if isinstance(value, numbers.Real) else text)
    except ValueError:
        number = math.nan
    if not value_range.low <= number <= value_range.high or number_type(number) != number:
        raise UserError(f"{key} must be {value_range.description}, not {value!r}.")
    return number_type(number)


def _normalize_number_list(key: str, value: Any) -> str:
    """Accepts one number, a sequence, or text such as "0.1, inf"."""
    items = value.strip(" []()").split(",") if isinstance(value, str) else np.ravel(value)
    try:
        values = [float(item) for item in items]
    except (TypeError, ValueError):
        values = []
    if not values or any(map(math.isnan, values)):
        raise UserError(f"{key} must be one number, or several with commas between, not {value!r}.")
    return ",".join(map(repr, values))


def _normalize_json_object(key: str, text: str) -> str:
    """Returns canonical JSON, so that whitespace and key order never distinguish two runs."""
    try:
        content = json.loads(text.strip() or "{}")
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise UserError(
            f'{key} must be a JSON object, such as {{"gravity": 3.7, "windy": true}}, not {text}. '
            "In a shell, put single quotes around it."
        )
    return json.dumps(content, sort_keys=True) if content else ""
