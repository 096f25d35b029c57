"""Assigns a role to each column or array, from the config or from its default names."""

import re
from collections.abc import Mapping, Sequence

from dt_jax.common.errors import UserError
from dt_jax.common.formatting import format_names
from dt_jax.config.columns import ColumnsConfig
from dt_jax.data.column_names import (
    DEFAULT_NAMES,
    VECTOR_ROLES,
    find_configured_columns,
    find_default_columns,
    find_next_columns,
    match_pattern,
    normalize_name,
    split_patterns,
)
from dt_jax.tools.ingest.parsing import reward_expression
from dt_jax.tools.ingest.parsing.reward_expression import MINUS

Roles = dict[str, list[str]]  # the columns of each role that has any

# Their names have other uses too, so they count only where their values fit.
WEAK_ROLES = ("masks", "time_limits", "is_padding", "episode_lengths")


def find_roles(
    names: Sequence[str], columns: ColumnsConfig, layout_names: Mapping[str, str]
) -> Roles:
    """Returns the names of each role. `columns` overrides `layout_names`, which overrides the
    defaults.
    """
    roles, unassigned, default_names = {}, list(names), DEFAULT_NAMES | dict(layout_names)
    patterns_by_role = {role: text.strip() for role, text in vars(columns).items() if text.strip()}
    terms = [
        name for name in get_reward_weights(columns, names) if name != reward_expression.CONSTANT
    ]
    if "rewards" in patterns_by_role and not match_pattern(patterns_by_role["rewards"], unassigned):
        patterns_by_role["rewards"] = (
            "none" if terms else patterns_by_role["rewards"].lstrip(MINUS).strip()
        )
    next_columns = find_next_columns(names)
    for role in dict.fromkeys([*patterns_by_role, *layout_names, *default_names]):
        if role in patterns_by_role:
            matches = find_configured_columns(
                role, patterns_by_role[role], unassigned, next_columns
            )
        else:
            matches = find_default_columns(
                role, default_names[role], [name for name in unassigned if name not in next_columns]
            )
        if len(set(matches)) < len(matches) or (
            len(matches) > 1 and role not in (*VECTOR_ROLES, "allowed")
        ):
            if role in WEAK_ROLES:
                continue
            raise UserError(
                f"More than one column claims to be the {role}: {format_names(matches)}."
            )
        if matches:
            roles[role], assigned = matches, set(matches)
            unassigned = [name for name in unassigned if name not in assigned]
    if terms:  # which may be observations or actions too
        roles["rewards"] = terms
        if duplicates := [name for name in terms if names.count(name) > 1]:
            raise UserError(f"More than one column is named {format_names(duplicates)}.")
    for role in ("observations", "actions"):
        if role not in roles:
            raise UserError(
                f"It has no {role!r} by any usual name. It holds: {format_names(names)}. "
                f"Name them with --config.data.columns.{role}=NAME,NAME."
            )
    if "step" in roles:  # which is enough, and times come in many forms
        roles.pop("time", None)
    if "timeouts" in roles or "timeouts" in patterns_by_role:
        roles.pop("time_limits", None)
    if "terminals" in roles or "terminals" in patterns_by_role:
        roles.pop("not_terminals", None)
    if "next_observations" not in patterns_by_role:
        _pair_next_observations(roles, next_columns, are_named="observations" in patterns_by_role)
    return roles


def get_reward_weights(columns: ColumnsConfig, names: Sequence[str]) -> dict[str, float]:
    """Returns each column's weight if the reward is a sum, or {} if it has its own column."""
    text = columns.rewards.strip()
    if text.lower() in ("", "none") or not names:
        return {}
    matches = match_pattern(text, names) or match_pattern(text.lstrip(MINUS).strip(), names)
    vector_patterns = split_patterns(f"{columns.observations},{columns.actions}", names)
    if matches and not any(match_pattern(pattern, matches) for pattern in vector_patterns):
        return {}
    return reward_expression.parse_weights(text, tuple(names))


def _pair_next_observations(
    roles: Roles, next_columns: Mapping[str, str], *, are_named: bool
) -> None:
    """Pairs next observations by name, since the default ones may not match the configured
    observations.
    """
    next_by_name = {current: name for name, current in next_columns.items()}
    paired = [next_by_name[name] for name in roles["observations"] if name in next_by_name]
    if are_named:
        roles.pop("next_observations", None)
    elif len(paired) == len(roles["observations"]):
        roles["next_observations"] = paired


def count_known_names(names: Sequence[str], columns: ColumnsConfig) -> int:
    """Counts the `names` that are default names or appear in `columns`."""
    known = {
        name
        for role, defaults in DEFAULT_NAMES.items()
        for name in find_default_columns(role, defaults, names)
    }
    patterns = {
        pattern.lower()
        for text in (*vars(columns).values(), re.sub(f"[{MINUS}+*]", ",", columns.rewards))
        for pattern in split_patterns(text, names)
    }
    wildcard_matches = (
        match_pattern(pattern, names) for pattern in patterns if "*" in pattern or "?" in pattern
    )
    return len(known.union(*wildcard_matches, (name for name in names if name.lower() in patterns)))


def list_used_names(roles: Roles) -> list[str]:
    return list(dict.fromkeys(name for names in roles.values() for name in names))


def get_field_names(names: Sequence[str], role: str = "observations") -> list[str] | None:
    """Returns the names of the fields, or None if the columns form one unnamed vector."""
    if len({name.partition("/")[0] for name in names}) == 1 and all("/" in n for n in names):
        return [name.partition("/")[2] for name in names]
    return list(names) if any(get_field_stem(name, role) for name in names) else None


def get_field_stem(name: str, role: str = "observations") -> str:
    """Returns the field that a column belongs to: "obs_goal_0" belongs to "goal"."""
    bases = "|".join(DEFAULT_NAMES[role].split())
    return re.sub(rf"^({bases})(_|\d+$|$)|_?\d+$", "", normalize_name(name)).lstrip("0123456789")


def describe_roles(roles: Roles, names: Sequence[str]) -> str:
    used = "; ".join(
        role if roles[role] == [role] else f"{role} from {format_names(roles[role])}"
        for role in (*reversed(DEFAULT_NAMES), "allowed")
        if role in roles
    )
    used_names = set(list_used_names(roles))
    unused = [name for name in names if name and name not in used_names]
    return f"Read {used}." + (f" Not read: {format_names(unused)}." if unused else "")
