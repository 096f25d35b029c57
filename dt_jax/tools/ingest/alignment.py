"""Matches columns by name: across sources, and against a saved run or an environment."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dt_jax.common import flatten
from dt_jax.common.errors import UserError
from dt_jax.common.flatten import Fields
from dt_jax.common.formatting import format_names
from dt_jax.common.images import describe_image
from dt_jax.common.schema import TEXT, Categories, Schema, find_category
from dt_jax.data import segments
from dt_jax.data.column_names import normalize_name
from dt_jax.data.episodes import Episodes, concatenate_episodes
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.categories import merge_spellings
from dt_jax.tools.ingest.parsing.column_roles import get_field_stem
from dt_jax.tools.ingest.parsing.read_context import ReadContext

_MIN_MISFIT_REDUCTION = 0.25  # of a misfit from 0 to 1


def is_matched_by_name(expected: Fields, actual: Fields) -> bool:
    """Columns without names, and the leaves of a Tuple space, are matched by position."""
    return bool(actual) and not all(name.partition("/")[0].isdecimal() for name, _ in expected)


def _find_columns(expected: list[str], actual: list[str], role: str) -> list[list[int]]:
    """Returns the indices in `actual` of each of `expected`: by name, normalized name or stem."""
    indices = collections.defaultdict(list)
    for index, name in enumerate(actual):
        for key in enumerate((name, normalize_name(name), get_field_stem(name, role))):
            indices[key].append(index)
    return [
        indices[0, name] or indices[1, normalize_name(name)] or indices[2, normalize_name(name)]
        for name in expected
    ]


def match_columns(
    target: str, expected: Fields, source: str, actual: Fields, role: str, size: int
) -> list[int]:
    """Returns the column of `source` for each of the `size` columns that `target` expects.

    Raises:
        UserError: If their names or sizes do not match.
    """
    if expected == actual or not is_matched_by_name(expected, actual):
        return list(range(size))
    matches = _find_columns(list(dict(expected)), flatten.list_column_fields(actual), role)
    order = [column for columns in matches for column in columns]
    if list(map(len, matches)) != [count for _, count in expected] or len(set(order)) < len(order):
        raise UserError(
            f"The data does not fit. {source} has the "
            f"{'fields' if role == 'observations' else role} {flatten.describe_fields(actual)}; "
            f"{target} has {flatten.describe_fields(expected)}."
        )
    return order


def match_categories(
    target: str, expected: Schema, source: str, actual: Schema
) -> list[dict[str, Categories]]:
    """Returns the categories in `actual` of `expected`'s text observations, and text actions."""
    results = []
    for role in ("observations", "actions"):
        names, known = (_get_categories(schema, role) for schema in (expected, actual))
        matches = [[index] for index in range(len(names))]
        if is_matched_by_name(*(tuple(dict.fromkeys(n, 1).items()) for n in (names, known))):
            matches = _find_columns(list(names), list(known), role)
        if sorted(matches) != [[index] for index in range(len(known))]:
            raise UserError(
                f"The {role} of {source} have text in {format_names(list(known))}, and those of "
                f"{target} in {format_names(list(names))}. Nothing maps numbers to words, so use "
                "text in both, which is a Text space in an environment, or numbers in both."
            )
        categories = list(known.values())
        results.append({name: categories[i] for name, (i,) in zip(names, matches, strict=True)})
    return results


def _get_categories(schema: Schema, role: str) -> dict[str, Categories]:
    if role == "observations":
        return dict(schema.categories)
    return {field.name: field.categories for field in schema.action_parts if field.dtype == TEXT}


def align_to_schema(
    target: str,
    fields: Fields,
    schema: Schema,
    sizes: tuple[int, int],
    episodes: Episodes,
    source: str,
) -> Episodes:
    """Returns `episodes` with the `fields`, the categories and the two `sizes` of `target`."""
    episodes = _recode_categories(target, schema, episodes, source)

    def get_order(expected: Fields, actual: Fields, role: str, size: int) -> Any:
        if (actual_size := getattr(episodes, role).shape[1]) != size:
            names = [f" ({flatten.describe_fields(f)})" * bool(f) for f in (actual, expected)]
            raise UserError(
                f"{source} has {role} of size {actual_size}{names[0]}, and {target} has "
                f"{size}{names[1]}."
            )
        order = match_columns(target, expected, source, actual, role, size)
        return slice(None) if order == sorted(order) else order

    observation_order = get_order(fields, episodes.fields, "observations", sizes[0])
    action_fields = episodes.schema.action_parts
    action_order = get_order(
        schema.action_fields, episodes.schema.action_fields, "actions", sizes[1]
    )
    if not isinstance(action_order, slice):
        by_column = [field for field in action_fields for _ in range(field.size)]
        action_fields = tuple(dict.fromkeys(by_column[column] for column in action_order))
    note = f"Its observations have no names, and are read as {flatten.describe_fields(fields)}."
    return replace(
        episodes.map_observations(
            lambda rows: rows[:, observation_order], fields or episodes.fields
        ),
        actions=episodes.actions[:, action_order],
        schema=replace(episodes.schema, categories=schema.categories, action_parts=action_fields),
        notes=(*episodes.notes, *[note] * bool(fields and not episodes.fields)),
    )


def _recode_categories(target: str, schema: Schema, episodes: Episodes, source: str) -> Episodes:
    """The data may lack some of the categories of `target`, or have more."""
    observed, chosen = match_categories(source, episodes.schema, target, schema)
    logged = dict(episodes.schema.categories)

    def recode_observations(observations: np.ndarray) -> np.ndarray:
        blocks = flatten.split_by_field(observations, episodes.fields)
        for name in logged:  # an unknown category is all zeros, as at inference
            indices = np.array([find_category(text, observed[name]) for text in logged[name]])
            blocks[name] = blocks[name] @ (indices[:, None] == range(len(observed[name])))
        return np.hstack(list(blocks.values()))

    if logged != observed:
        sizes = dict(episodes.fields) | {name: len(observed[name]) for name in logged}
        episodes = episodes.map_observations(recode_observations, tuple(sizes.items()))
    if chosen == _get_categories(episodes.schema, "actions"):
        return episodes
    actions, fields, column = episodes.actions.copy(), [], 0
    for field in episodes.schema.action_parts:
        if field.categories:
            known = chosen[field.name]
            known += tuple(text for text in field.categories if find_category(text, known) < 0)
            indices = np.array([find_category(text, known) for text in field.categories])
            actions[:, column] = indices[actions[:, column].astype(int)]
            field = field._replace(categories=known)
        fields.append(field)
        column += field.size
    schema = replace(episodes.schema, action_parts=tuple(fields))
    return replace(episodes, actions=actions, schema=schema)


def align_sources(sources: Mapping[str, Episodes], context: ReadContext) -> dict[str, Episodes]:
    """Returns `sources` with the same columns in the same order, and all their categories."""
    target = min(sources, key=lambda name: _rank_fields(sources[name].fields, "observations"))
    reference, schemas = sources[target], {name: data.schema for name, data in sources.items()}
    for name, episodes in sources.items():
        if (images := _describe_images(episodes)) != _describe_images(reference):
            raise UserError(f"{name} has {images}; {target} has {_describe_images(reference)}.")
    acting = min(schemas.values(), key=lambda schema: _rank_fields(schema.action_fields, "actions"))
    schema = replace(
        reference.schema, action_parts=acting.action_parts, action_form=acting.action_form
    )
    matches = [match_categories(target, schema, *item) for item in schemas.items()]

    def merge_categories(role_index: int, name: str) -> Categories:
        texts = [text for match in matches for text in match[role_index].get(name, ())]
        priorities = np.linspace(3, 2, len(texts))  # so that the first source's spelling is used
        return merge_spellings(name, texts, priorities, context.resolve_issue)[0]

    categories = {name: merge_categories(0, name) for name, _ in schema.categories}
    action_fields = [
        f._replace(categories=merge_categories(1, f.name)) for f in schema.action_parts
    ]
    schema = replace(
        schema, categories=tuple(categories.items()), action_parts=tuple(action_fields)
    )
    fields = tuple((name, len(categories.get(name, ())) or size) for name, size in reference.fields)
    sizes = (
        sum(dict(fields).values()) or reference.observations.shape[1],
        reference.actions.shape[1],
    )
    aligned = {
        name: replace(align_to_schema(target, fields, schema, sizes, data, name), schema=schema)
        for name, data in sources.items()
    }
    for name, episodes in sources.items():
        if reference.fields and not (episodes.fields or reference.schema.images):
            context.resolve_issues(_check_unnamed_order(target, aligned[target], name, episodes))
    return aligned


def _check_unnamed_order(
    target: str, named: Episodes, source: str, unnamed: Episodes
) -> Iterator[Issue]:
    """Columns without names are matched by position, but their values may fit another order."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    expected, actual = (np.quantile(e.observations, [0.1, 0.5, 0.9], 0) for e in (named, unnamed))
    widths = np.ptp(expected, axis=0)[:, None] + np.ptp(actual, axis=0)
    distances = np.abs(expected[:, :, None] - actual[:, None]).mean(0)
    misfits = distances / np.maximum(distances + widths, 1e-30)  # [named column, unnamed column]
    order = linear_sum_assignment(misfits)[1]
    reductions = misfits.diagonal() - misfits[range(len(order)), order]
    if reductions[column := reductions.argmax()] > _MIN_MISFIT_REDUCTION:
        label = flatten.list_column_labels(named.fields, len(order))[column]
        yield Issue(
            "unnamed_order",
            f"The observations of {source} have no names, and their column {order[column]} looks "
            f"more like {label} than their column {column} does. Put them in the order of "
            f"{target}: {flatten.describe_fields(named.fields)}.",
        )


def _rank_fields(fields: Fields, role: str) -> tuple[float, int]:
    """Ranks the most general names first: "goal" matches "obs_goal_0", but not the reverse."""
    prefixed_count = sum(get_field_stem(name, role) != normalize_name(name) for name, _ in fields)
    return len(fields) or np.inf, prefixed_count


def _describe_images(episodes: Episodes) -> str:
    shapes = (
        [episodes.image_shape] if episodes.image_shape else dict(episodes.schema.images).values()
    )
    return " and ".join(map(describe_image, shapes)) or "no images"


def concatenate_sources(sources: Mapping[str, Episodes]) -> Episodes:
    """Joins the result of `align_sources`. Steps with no rewards are marked as unlabelled."""
    datasets = list(sources.values())
    mask_sizes = {
        name: 0 if data.allowed is None else data.allowed.shape[1] for name, data in sources.items()
    }
    if len(set(mask_sizes.values())) > 1:
        counts = "; ".join(f"{name} has {size}" for name, size in mask_sizes.items())
        raise UserError(f"The sources differ in the size of their action masks: {counts}.")
    if any(data.are_segments for data in datasets):
        datasets = [data if data.are_segments else segments.as_segments(data) for data in datasets]
    if any(data.final_observations is None for data in datasets):
        datasets = [replace(data, final_observations=None) for data in datasets]
    has_labels = any(data.labelled is not None for data in datasets)
    if has_labels or len({data.rewards is None for data in datasets}) > 1:
        datasets = list(map(_with_labels, datasets))
    changes: dict[str, Any] = {
        key: tuple(f"{name}: {text}" for name in sources for text in getattr(sources[name], key))
        for key in ("notes", "warnings")
    }
    for key in ("env_id", "env_kwargs", "reference_returns"):
        value, *others = {getattr(data, key) for data in datasets}
        changes[key] = None if others else value
    return replace(concatenate_episodes(datasets), **changes)


def _with_labels(episodes: Episodes) -> Episodes:
    if episodes.labelled is not None:
        return episodes
    has_rewards = episodes.rewards is not None
    rewards = episodes.rewards if has_rewards else np.zeros(episodes.steps, np.float32)
    return replace(episodes, rewards=rewards, labelled=np.full(episodes.steps, has_rewards))
