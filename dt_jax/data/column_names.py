"""Matches column names against patterns and against each role's default names."""

import collections
import csv
import fnmatch
import functools
import io
import re
from collections.abc import Collection, Mapping, Sequence

from dt_jax.common.errors import UserError, suggest_alternative

# In order of precedence, both between roles and within one.
DEFAULT_NAMES = {
    "next_observations": "next_observations next_observation next_obs next_states next_state "
    "observations_next observation_next obs_next state_next new_obs new_state",
    "episode_ends": "episode_terminals episode_ends dones_float is_last",
    "episode_starts": "episode_starts episode_start is_first",
    "episode_lengths": "episode_lengths traj_lengths lengths seq_lens episode_length length",
    "terminals": "terminals terminal terminated terminateds terminations termination "
    "is_terminal is_terminated",
    "not_terminals": "not_terminal not_terminals not_done not_dones nonterminal nonterminals "
    "non_terminal not_terminated",
    "timeouts": "timeouts timeout truncated truncateds truncations truncation is_truncated "
    "time_limit_truncated infos_time_limit_truncated",
    "dones": "dones done next_done is_done",
    "masks": "masks mask discounts discount continues continue alive valids valid is_valid "
    "attention_mask filled",
    "time_limits": "time_limit timed_out time_limit_reached hit_time_limit is_timeout",
    "is_padding": "is_padding is_pad padding",
    "episode": "episode episode_id episode_ids episode_index episode_idx episode_number ep ep_id "
    "eps_id trajectory trajectory_id traj traj_id",
    "step": "step step_id step_index step_idx step_number timestep time_step frame_index",
    "time": "t time timestamp",
    "rewards": "rewards reward next_reward rews rew r",
    "actions": "actions action acts act a",
    "observations": "observations observation obs states state s o",
}
VECTOR_ROLES = ("observations", "actions", "next_observations")
# What a logger records about an action, which is no part of it.
_ABOUT_AN_ACTION = re.compile(
    r"(.*_)?(masks?|probs?|probability|probabilities|logps?|logprobs?|logits|dist_inputs|is_pad)"
)
_NEXT = re.compile(r"(^|_)(next|prime|tp1)(?=_|\d|$)")
_UNIT = re.compile(r"\s*(\([^()]*[^\d\s()][^()]*\)|\[[^][]*[^\d\s\][][^][]*\])\s*$")


@functools.lru_cache(1 << 16)
def normalize_name(name: str) -> str:
    """ "Episode ID", "episodeId" and "episode.id" are all "episode_id", and "s'" is "s_next"."""
    name = re.sub(
        "(['\N{PRIME}\N{RIGHT SINGLE QUOTATION MARK}](?![a-z])|_?t ?\\+ ?1)", _replace_prime, name
    )
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


def _replace_prime(mark: re.Match[str]) -> str:
    """A pair of quotes around a name is no prime."""
    return "_" if mark.string.count(mark[0]) > 1 else "_next_"


def find_next_columns(names: Sequence[str]) -> dict[str, str]:
    """Each observation or action that is named as the next value of another, with that other."""
    by_plain = {normalize_name(name): name for name in names}
    bases = tuple(f"{DEFAULT_NAMES['observations']} {DEFAULT_NAMES['actions']}".split())
    pairs = {
        name: _NEXT.sub("", normalize_name(name)).strip("_")
        for name in names
        if _NEXT.search(normalize_name(name))
    }
    return {
        name: by_plain[other]
        for name, base_name in pairs.items()
        for other in (f"{base_name}_t", re.sub(r"_(?=\d)", "", base_name), base_name)
        if other in by_plain and re.split(r"[_\d]", other)[0] in bases
    }


def find_observation_columns(names: Sequence[str], patterns: str) -> list[str]:
    """Returns those of `names` that the `patterns` select as the observation, in order."""
    if patterns.strip():
        return find_configured_columns("observations", patterns.strip(), names, {})
    next_columns = find_next_columns(names)
    candidates = [name for name in names if name not in next_columns]
    return find_default_columns("observations", DEFAULT_NAMES["observations"], candidates)


def split_patterns(text: str, names: Collection[str] = ()) -> list[str]:
    """Splits at the commas that are neither in double quotes nor within one of `names`."""
    patterns = next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), [])
    for name in sorted((name for name in names if "," in name), key=len, reverse=True):
        tokens = [token.strip().lower() for token in name.split(",")]
        for start in range(len(patterns)):
            if [token.strip().lower() for token in patterns[start:][: len(tokens)]] == tokens:
                patterns[start : start + len(tokens)] = [name]
    return [pattern.strip() for pattern in patterns if pattern.strip()]


def join_patterns(patterns: Sequence[object]) -> str:
    """Inverts `split_patterns`."""
    csv.writer(text := io.StringIO(), lineterminator="").writerow(patterns)
    return text.getvalue()


def match_pattern(pattern: str, names: Sequence[str]) -> list[str]:
    lowered = pattern.lower()
    literal = lowered.replace("[", "[[]")  # as in "obs[0]" or "speed [m/s]"
    return [
        name
        for name in names
        if fnmatch.fnmatchcase(name.lower(), literal) or name.lower().startswith(f"{lowered}/")
    ]


def find_configured_columns(
    role: str, text: str, names: Sequence[str], next_columns: Mapping[str, str]
) -> list[str]:
    """A pattern such as "state_*" does not take in "state_0_next", which is not yet known."""
    columns: dict[str, None] = {}
    exact = collections.Counter(names)
    for pattern in (
        split_patterns(text, names if "," in text else ()) if text.lower() != "none" else []
    ):
        if not (matches := [pattern] if pattern in exact else match_pattern(pattern, names)):
            raise UserError(
                f"data.columns.{role} names {pattern!r}, and no unused column matches. "
                + suggest_alternative(pattern, names)
            )
        if role == "allowed":  # as the choices are ordered, whatever the file's order is
            matches = sorted(matches, key=lambda name: get_natural_sort_key(name.lower()))
        matched = set(matches)
        columns |= dict.fromkeys(name for name in matches if next_columns.get(name) not in matched)
    return [name for name in columns for _ in range(exact[name])]  # twice if it is ambiguous


def find_default_columns(role: str, default_names: str, names: Sequence[str]) -> list[str]:
    """A unit, as in "reward (EUR)", is overlooked if no name matches as it stands."""
    exact = _find_by_base_name(
        role, default_names, [(name, normalize_name(name)) for name in names]
    )
    return exact or _find_by_base_name(
        role, default_names, [(name, normalize_name(_UNIT.sub("", name))) for name in names]
    )


def _find_by_base_name(
    role: str, default_names: str, normalized_names: Sequence[tuple[str, str]]
) -> list[str]:
    for base in default_names.split():
        suffixes = [
            (name, normalized[len(base) :])
            for name, normalized in normalized_names
            if normalized.startswith(base)
        ]
        matches = exact_matches = [name for name, rest in suffixes if not rest]
        if role in VECTOR_ROLES:
            numbered = [(rest.removeprefix("_"), name) for name, rest in suffixes]
            indexed = sorted((int(index), name) for index, name in numbered if index.isdecimal())
            matches = exact_matches + [name for _, name in indexed]
            # Beside `action`, an `action_log_prob` is something else.
            if len(base) > 1 and not (exact_matches or (role == "actions" and matches)):
                named = {name for name, rest in suffixes if rest.startswith("_")}
                if role == "actions":
                    named = {
                        name
                        for name in named
                        if not _ABOUT_AN_ACTION.fullmatch(normalize_name(name))
                    }
                if not named <= set(matches):
                    named.update(matches)
                    matches = [name for name, _ in suffixes if name in named]
        if matches:
            return matches
    return []


def get_natural_sort_key(name: str) -> list[int | str]:
    """Sorts "demo_9" before "demo_10"."""
    tokens = re.split(r"([0-9]{1,40})", name)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]
