"""The meaning of observation and action columns: categories, and an action's named fields.

A categorical observation field is one-hot. A categorical action field is its category's index.
"""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.common.flatten import Fields, as_vector, iterate_leaves, list_column_labels
from dt_jax.common.images import ImageFields

Categories = tuple[str, ...]
TEXT = "str"
# ANSI color codes and zero-width characters.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\0\u200b\ufeff]")


def normalize_category(text: Any) -> str:
    """Removes differences in whitespace, invisible characters, a final period and a word's case.

    The case of a short or mixed-case text may be its meaning, as in "mW" and "MW".
    """
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", str(text)))
    text = " ".join(text.split()).removesuffix(".")
    casings = text.lower(), text.upper(), text.title(), text.capitalize()
    return text.casefold() if text in casings and sum(map(str.isalpha, text)) > 2 else text


def find_category(text: Any, categories: Categories) -> int:
    """Returns the index of `text` in `categories`, or -1."""
    keys, key = list(map(normalize_category, categories)), normalize_category(text)
    if key not in keys:
        keys, key = [other.casefold() for other in keys], key.casefold()
    return keys.index(key) if key in keys else -1


class ActionField(NamedTuple):
    """A table column, or a leaf of a Dict or Tuple action space."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    categories: Categories = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Schema:
    categories: tuple[tuple[str, Categories], ...] = ()  # of the observation's text fields
    action_parts: tuple[ActionField, ...] = ()  # () for a plain vector
    # The structure of a policy's action: a vector, a dict by column, or that of a Dict or Tuple
    # space.
    action_form: Literal["vector", "columns", "space"] = "vector"
    images: ImageFields = ()  # among the observation's fields

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Schema":
        return cls(
            tuple((name, tuple(names)) for name, names in content["categories"]),
            tuple(
                ActionField(name, tuple(shape), dtype, tuple(names))
                for name, shape, dtype, names in content["action_parts"]
            ),
            content["action_form"],
            tuple((name, tuple(shape)) for name, shape in content["images"]),
        )

    @property
    def has_text_actions(self) -> bool:
        return any(field.dtype == TEXT for field in self.action_parts)

    @property
    def has_text(self) -> bool:
        return bool(self.categories) or self.has_text_actions

    @property
    def action_fields(self) -> Fields:
        return tuple((field.name, field.size) for field in self.action_parts)

    def list_action_categories(self, size: int) -> list[Categories]:
        """Returns the categories of each of an action's `size` columns, or () for a numeric one."""
        categories = [field.categories for field in self.action_parts for _ in range(field.size)]
        return categories or [()] * size

    def list_observation_labels(self, fields: Fields, size: int) -> list[str]:
        """Returns a label for each column, such as "price" and "weather=storm"."""
        if not (categories := dict(self.categories)):
            return list_column_labels(fields, size)
        return [
            label
            for name, count in fields
            for label in (
                [f"{name}={category}" for category in categories[name]]
                if name in categories
                else list_column_labels(((name, count),), count)
            )
        ]

    def flatten_observation(self, observation: Any, fields: Fields = ()) -> np.ndarray:
        """Returns the observation as [O]. An unknown category is all zeros."""
        if not (categories := dict(self.categories)):
            return as_vector(observation, fields)
        if isinstance(observation, str):
            observation = [observation]
        if isinstance(observation, list | tuple) and len(observation) == len(fields):
            observation = dict(zip(dict(fields), observation, strict=True))
        if not isinstance(observation, Mapping):
            return as_vector(observation, fields)
        encoded = {
            name: np.arange(len(categories[name])) == find_category(value, categories[name])
            if name in categories
            else value
            for name, value in iterate_leaves(observation)
        }
        return as_vector(encoded, fields)

    def unflatten_action(self, row: np.ndarray) -> Any:
        """Converts one action [A] to its structure."""

        def unbatch(field: ActionField, values: np.ndarray) -> Any:
            is_plain = self.action_form == "columns" or values.dtype.kind != "f"
            return values.item() if is_plain and not field.shape else values[0, ...]

        return self._build_structure(
            {field: unbatch(field, values) for field, values in self._split_fields(row[None])}
        )

    def unflatten_actions(self, rows: np.ndarray) -> Any:
        """Converts actions [N, A] to their structure, with N rows in each field."""
        return self._build_structure(dict(self._split_fields(rows)))

    def _split_fields(self, rows: np.ndarray) -> list[tuple[ActionField, np.ndarray]]:
        edges = np.cumsum([field.size for field in self.action_parts])
        arrays = []
        for field, values in zip(self.action_parts, np.split(rows, edges, axis=1), strict=False):
            if field.dtype == TEXT or np.dtype(field.dtype).kind != "f":
                values = np.rint(values).astype(int)
            values = np.array(field.categories)[values] if field.dtype == TEXT else values
            arrays.append((field, values.astype(field.dtype).reshape(-1, *field.shape)))
        return arrays

    def _build_structure(self, values: Mapping[ActionField, Any]) -> Any:
        by_name = {field.name: value for field, value in values.items()}
        return by_name if self.action_form == "columns" else _build_tree(by_name)

    def flatten_actions(self, actions: Any, count: int) -> Any:
        """Inverts `unflatten_actions` to [count, A]. A plain vector is returned unchanged."""
        names = [field.name for field in self.action_parts]
        if isinstance(actions, str) and len(names) == 1:
            actions = {names[0]: actions}
        if not isinstance(actions, Mapping) and self.action_form != "space":
            return actions
        if (by_name := dict(iterate_leaves(actions))).keys() != set(names):
            raise UserError(f"executed must have the fields {names}, not {list(by_name)}.")
        columns = []
        for field in self.action_parts:
            values = np.ravel(by_name[field.name])
            if field.dtype == TEXT:
                texts, values = (
                    values,
                    np.array([find_category(w, field.categories) for w in values]),
                )
                if (values < 0).any():
                    raise UserError(
                        f"executed has {field.name}={str(texts[values.argmin()])!r}, which is not "
                        f"one of the policy's actions: {', '.join(field.categories)}."
                    )
            if values.size != count * field.size:
                raise UserError(
                    f"executed has {values.size} values of {field.name}, not {count * field.size}."
                )
            columns.append(values.reshape(count, -1))
        return np.concatenate(columns, axis=1)


def _build_tree(by_path: Mapping[str, Any]) -> Any:
    """Inverts `iterate_leaves`. Keys that count from 0 become a tuple."""
    if "" in by_path:
        return by_path[""]
    children: dict[str, dict[str, Any]] = {}
    for path, value in by_path.items():
        key, _, rest = path.partition("/")
        children.setdefault(key, {})[rest] = value
    if children.keys() == set(map(str, range(len(children)))):
        return tuple(_build_tree(children[str(index)]) for index in range(len(children)))
    return {key: _build_tree(child) for key, child in children.items()}
