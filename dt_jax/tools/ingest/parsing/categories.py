"""Text columns. Each distinct text is carried as a code, and the categories are resolved last."""

import collections
import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dt_jax.common.errors import UserError, translate_parse_errors
from dt_jax.common.flatten import split_by_field
from dt_jax.common.schema import TEXT, Categories, normalize_category
from dt_jax.data.episodes import Episodes
from dt_jax.data.memory_limit import check_memory_limit
from dt_jax.tools.ingest.issues import Issue

MAX_CATEGORY_COUNT = 256
NO_VALUE = ("", "n/a", "#n/a", "nan", "null", "<na>")
NA_VALUES_HINT = " If that stands for no value, name it with --config.data.na_values."
NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
WORD = re.compile(r"[^\W\d_](?!.*\d[.,]\d)")  # "EUR 3.50" is an amount with a unit
_BAND = re.compile(r"[<>\u2264\u2265]=? ?[\d.]+\D*|[\d.]+ ?\+\D*|[\d.]+ ?(-|\u2013|to) ?[\d.]+\D*")
_MAX_COUNTS_BESIDE_BANDS = 32  # as in 0, 1, 2 and 3+

ResolveIssue = Callable[[Issue], bool]


@dataclass(frozen=True)
class TextColumn:
    """A column whose cells are `names[codes]`. A code of -1 is an empty cell."""

    codes: np.ndarray  # [N]
    names: list[str]

    @classmethod
    def from_values(cls, values: Any) -> "TextColumn":
        if isinstance(values, TextColumn):
            return values
        values = np.ravel(values)
        if values.dtype.kind in "OS":
            with translate_parse_errors("UTF-8 text", UnicodeDecodeError):
                texts = [x.decode() if isinstance(x, bytes) else x for x in values.tolist()]
            values = np.array(["" if text is None else str(text) for text in texts])
        distinct, codes = np.unique(values, return_inverse=True)
        return cls(codes, [str(value).strip() for value in distinct.tolist()])

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> Any:
        if np.ndim(codes := self.codes[rows]):
            return TextColumn(codes, self.names)
        return self.names[codes] if codes >= 0 else ""

    def match_cells(self, predicate: Callable[[str], object]) -> np.ndarray:
        return np.array([*map(bool, map(predicate, self.names)), False])[self.codes]

    def compact(self) -> "TextColumn":
        """Returns the column without the names that no cell has."""
        used, codes = np.unique(self.codes, return_inverse=True)
        return TextColumn(codes - (used[:1] < 0).sum(), [self.names[i] for i in used[used >= 0]])

    def to_numbers(self, *, may_be_flags: bool) -> np.ndarray | None:
        """Returns floats [N] if every cell is a plain number or has no value."""
        known = dict.fromkeys(NO_VALUE, "nan") | (
            {"true": "1", "false": "0"} if may_be_flags else {}
        )
        cells = [known.get(name.lower(), name) for name in self.names]
        if set(cells) == {"nan"} and not may_be_flags:  # which may be text or numbers
            return None
        if all(cell == "nan" or (NUMBER.fullmatch(cell) and "," not in cell) for cell in cells):
            return np.array([*cells, "nan"], float)[self.codes]
        return None

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.array([*self.names, ""])[self.codes]


def clear_na_values(values: Any, na_values: Sequence[str]) -> Any:
    """Returns `values`, a column of any type, with each cell among `na_values` empty."""
    texts = {text.casefold() for text in na_values}
    if isinstance(values, TextColumn):
        is_empty = values.match_cells(lambda cell: cell.casefold() in texts)
        return TextColumn(np.where(is_empty, -1, values.codes), values.names).compact()
    if isinstance(values, str):
        return None if values.strip().casefold() in texts else values
    if values is None or isinstance(values, bytes):
        return values
    if isinstance(values, list) or (values := np.asarray(values)).dtype.kind in "OU":
        return [clear_na_values(cell, na_values) for cell in values]
    numbers = [float(text) for text in texts if NUMBER.fullmatch(text) and "," not in text]
    if values.dtype.kind not in "fi":
        return values
    values = values.astype(np.result_type(values, np.float32))
    return np.where(np.isin(values, np.array(numbers, values.dtype)), np.nan, values)


def _list_values(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.casefold() not in (*NO_VALUE, "na", "inf")]


def are_words(cells: Sequence[str]) -> bool:
    """Whether most of the distinct `cells` begin with a letter."""
    cells = _list_values(list(map(normalize_category, cells)))
    return 2 * sum(bool(WORD.match(cell)) for cell in cells) > len(cells)


def are_labels(cells: Sequence[str]) -> bool:
    """Whether the distinct `cells` are like "18-35", "3+" or "1st", and no malformed numbers."""
    cells = _list_values(cells)
    others = [cell for cell in cells if not _BAND.fullmatch(cell)]
    if len(cells) > MAX_CATEGORY_COUNT or any(re.search(r"\d[.,:/-]\d", cell) for cell in others):
        return False
    if numbers := list(filter(NUMBER.fullmatch, others)):
        return len(others) < len(cells) and len(numbers) <= _MAX_COUNTS_BESIDE_BANDS
    units = collections.Counter(re.sub(r"[-+]?\d+", "0", cell) for cell in others)
    return all(2 * count <= len(cells) or unit.count("0") != 1 for unit, count in units.items())


class Vocabulary:
    """Assigns codes to the text of one source, in all its files and episodes, as it is read."""

    def __init__(self, columns: Sequence[str] = (), texts: Sequence[str] = ()) -> None:
        self.columns = set(columns)  # those that hold text
        self.codes = {text: code for code, text in enumerate(texts)}

    def encode(self, name: str, text: TextColumn) -> np.ndarray:
        """Returns the codes as floats [N], with NaN for a cell that has no value."""
        has_labels = are_labels(text.names)
        if not (name in self.columns or has_labels or are_words(text.names)):
            cell = next((cell for cell in text.names if not NUMBER.fullmatch(cell)), text[0])
            raise UserError(
                f"{name} holds text such as {cell[:40]!r}, not numbers or words.{NA_VALUES_HINT}"
            )
        self.columns.add(name)
        if not has_labels and (number := next(filter(NUMBER.fullmatch, text.names), None)):
            raise UserError(
                f"Column {name!r} holds words, and also the number {number}. If the words stand "
                "for no value, name them with --config.data.na_values."
            )
        if cell := next((cell for cell in text.names if re.search(r"\S{100}", cell)), ""):
            raise UserError(f"{name} holds encoded data, such as {cell[:30]!r}. Decode it first.")
        codes = [
            np.nan
            if normalize_category(cell).casefold() in NO_VALUE
            else self.codes.setdefault(cell, len(self.codes))
            for cell in text.names
        ]
        return np.array([*codes, np.nan], np.float32)[text.codes]

    def encode_categories(self, episodes: Episodes, resolve_issue: ResolveIssue) -> Episodes:
        """Makes each text field one-hot, and each text action its category's index."""
        if not (self.columns and (schema := episodes.schema).has_text):
            return episodes
        texts = list(self.codes)

        def resolve_column(name: str, codes: np.ndarray) -> tuple[Categories, np.ndarray]:
            used, rows, counts = np.unique(codes.astype(int), False, True, True)
            spellings = [texts[code] for code in used]
            categories, indices = merge_spellings(name, spellings, counts, resolve_issue)
            return categories, indices[rows]

        actions, fields, column = episodes.actions.copy(), [], 0
        for field in schema.action_parts:
            if field.dtype == TEXT:
                categories, actions[:, column] = resolve_column(field.name, actions[:, column])
                field = field._replace(categories=categories)
            fields.append(field)
            column += field.size
        schema = replace(schema, action_parts=tuple(fields))
        episodes = replace(episodes, actions=actions, schema=schema)
        return _encode_one_hot(episodes, resolve_column) if schema.categories else episodes


def _encode_one_hot(episodes: Episodes, resolve_column: Callable[..., Any]) -> Episodes:
    final = episodes.final_observations
    codes = np.concatenate([episodes.observations, *([] if final is None else [final])])
    blocks, categories = split_by_field(codes, episodes.fields), {}
    for name, _ in episodes.schema.categories:
        categories[name], blocks[name] = resolve_column(name, blocks[name][:, 0])
    sizes = dict(episodes.fields) | {name: len(names) for name, names in categories.items()}
    check_memory_limit(len(codes), len(codes) * sum(sizes.values()) * codes.itemsize)
    encoded, column = np.zeros((len(codes), sum(sizes.values())), codes.dtype), 0
    for name, block in blocks.items():
        if name in categories:
            encoded[np.arange(len(encoded)), column + block] = 1
        else:
            encoded[:, column : column + sizes[name]] = block
        column += sizes[name]
    return replace(
        episodes,
        observations=encoded[: episodes.steps],
        final_observations=None if final is None else encoded[episodes.steps :],
        fields=tuple(sizes.items()),
        schema=replace(episodes.schema, categories=tuple(categories.items())),
    )


def merge_spellings(
    name: str, spellings: Sequence[str], counts: np.ndarray, resolve_issue: ResolveIssue
) -> tuple[Categories, np.ndarray]:
    """Returns a column's sorted categories, and the index there of each of `spellings`.

    A category has the spelling with the highest of `counts`.
    """
    keys, totals = list(map(normalize_category, spellings)), collections.Counter[str]()
    for key, count in zip(keys, counts, strict=True):
        totals[key] += count
    if len(totals) > MAX_CATEGORY_COUNT:
        raise UserError(
            f"{name} holds {len(totals):,} different texts, such as {spellings[0][:40]!r}. A "
            f"column of categories may have {MAX_CATEGORY_COUNT}. Leave it out, or group them."
        )
    targets, by_case = {}, dict[str, str]()
    frequent = [key for key, total in totals.items() if total >= 20]
    for key, total in totals.most_common():
        issue = None
        if (target := by_case.setdefault(key.casefold(), key)) != key:
            issue = Issue("spellings", f"{name} has {key!r} and {target!r}, which differ in case.")
        for target in difflib.get_close_matches(key, frequent, 1, 0.8) if total == 1 else ():
            if re.sub(r"\D", "", key) == re.sub(r"\D", "", target):
                message = f"{name} is {key!r} only once, which may be a typo for {target!r}."
                is_typo = key.isalpha() and set(key) == set(target)
                issue = issue or Issue("spellings", message, is_specific=is_typo)
        targets[key] = target if issue and resolve_issue(issue) else key
    merged = sorted(set(targets.values()), key=lambda key: (key.casefold(), key))
    indices = np.array([merged.index(targets[key]) for key in keys], int)
    names = {indices[index]: spellings[index] for index in np.argsort(counts, kind="stable")}
    return tuple(names[index] for index in range(len(merged))), indices
