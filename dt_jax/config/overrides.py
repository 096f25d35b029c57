"""Lists and overrides settings by dotted key, such as "eval.episodes"."""

import dataclasses
import functools
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from flax.traverse_util import unflatten_dict

from dt_jax.common.errors import UserError, suggest_alternative
from dt_jax.config.settings import Settings
from dt_jax.config.validation import parse_value


def to_tree(settings: Settings) -> dict[str, Any]:
    return dataclasses.asdict(settings)


def flatten_config(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields pairs such as ("eval.episodes", 100)."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def to_tree_with_derived(requested: Settings, resolved: Settings) -> dict[str, Any]:
    """Returns the tree of `resolved`. Its group "derived" repeats what `requested` left unset."""
    before = to_flat_dict(requested)
    derived = {
        k: v for k, v in to_flat_dict(resolved).items() if before[k] is None and v is not None
    }
    return to_tree(resolved) | {"derived": unflatten_dict(derived, sep=".")}


def unset_derived_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Inverts `to_tree_with_derived` on a flat config. A value that was edited since stays set."""
    return {
        key: None if values.get(f"derived.{key}") == value else value
        for key, value in values.items()
        if not key.startswith("derived.")
    }


def to_flat_dict(settings: Settings) -> dict[str, Any]:
    return dict(flatten_config(to_tree(settings)))


def override_settings[SettingsT: Settings](
    settings: SettingsT, changes: Mapping[str, Any]
) -> SettingsT:
    """Returns `settings` with `changes` validated and applied. A value may be a string to parse."""
    known = to_flat_dict(settings)
    for key, value in changes.items():
        if key not in known:
            subject = f"A {settings.method} config" if settings.method else "A config"
            raise UserError(f"{subject} has no key {key!r}. {suggest_alternative(key, known)}")
        settings = _replace_value(settings, key.split("."), key, value)
    return settings


def omit_keys(group: Any, *names: str) -> dict[str, Any]:
    """Returns a config group's values except `names`, for use as keyword arguments."""
    return {name: value for name, value in vars(group).items() if name not in names}


@functools.cache
def _get_field_types(group: Any) -> dict[str, Any]:
    return typing.get_type_hints(group, include_extras=True)


def _replace_value(group: Any, path: list[str], key: str, value: Any) -> Any:
    name, *rest = path
    if rest:
        value = _replace_value(getattr(group, name), rest, key, value)
    else:
        value = parse_value(key, value, _get_field_types(group.__class__)[name])
    return dataclasses.replace(group, **{name: value})
