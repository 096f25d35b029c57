"""Checks on the episodes of all sources or batches together, in memory or on disk."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dt_jax.common.errors import UserError
from dt_jax.data import discrete_actions, outliers
from dt_jax.data.action_masks import encode_one_hot, infer_masked_action_space
from dt_jax.data.episodes import Episodes
from dt_jax.data.memmap import EpisodeSummary
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.validation.values import find_error_codes

_MIN_OUTLIER_DISTANCE = 1000  # in typical ranges, which the tail of valid data does not reach


def validate_episodes(episodes: Episodes, context: ReadContext, *, is_joined: bool) -> Episodes:
    """Returns `episodes` with any note. `is_joined` says that they were parsed in several parts."""
    if is_joined and not context.is_ignored("error_codes"):
        _require_no_error_codes(episodes, context)
    # Training applies the repair, since that leaves the data's fingerprint unchanged.
    if not context.is_ignored("outliers"):
        messages = outliers.describe_outliers(episodes, _MIN_OUTLIER_DISTANCE)
        is_kept = context.is_ignored("error_codes")
        context.resolve_issues(
            Issue("outliers", text, is_specific=not is_kept) for text in messages
        )
    if (sample := episodes.in_memory_sample).allowed is None:
        return episodes
    issues = list(_check_action_masks(sample))
    context.resolve_issues(issues)
    notes = (f"{issue.message} The policy will keep to the masks." for issue in issues)
    return replace(episodes, notes=(*episodes.notes, *notes))


def _require_no_error_codes(episodes: Episodes, context: ReadContext) -> None:
    """A part in which a column holds nothing but a code does not show that it is one."""
    for role in ("observations", "actions")[episodes.has_images :]:
        values = getattr(episodes, role)
        if episodes.is_on_disk:
            summary: EpisodeSummary = values.summary
            values = np.r_[getattr(episodes.in_memory_sample, role), summary.lows, summary.highs]
        for column, is_code, description in find_error_codes(values, role):
            raise UserError(
                f"In one source or batch, {outliers.list_labels(episodes, role)[column]} is "
                f"{values[is_code, column][0]:g}, where {description}. It seems to be an error "
                "code, so remove those steps. If the data is right as it stands, add "
                f"{context.format_flag('keep', 'error_codes')}."
            )


def _check_action_masks(episodes: Episodes) -> Iterator[Issue]:
    """The logged actions show whether the masks have their order and their polarity."""
    assert episodes.allowed is not None
    space = infer_masked_action_space([episodes])
    one_hot = encode_one_hot(episodes.actions, space)
    conflicts = one_hot.T.astype(float) @ ~episodes.allowed  # [logged action, excluded action]
    if not (count := int(conflicts.trace())):
        return
    from scipy.optimize import linear_sum_assignment  # slow to import

    message = f"{count:,} logged actions are not allowed by their own step's mask."
    if count > one_hot.sum() / 2:
        yield Issue("disallowed", f"{message} A mask must be 1 where an action is allowed.")
    elif conflicts[linear_sum_assignment(conflicts)].sum() < count / 4:
        order = discrete_actions.describe_action_space(space, episodes.schema)
        yield Issue("disallowed", f"{message} Another order would fit, but it must be {order}.")
    else:
        yield Issue("disallowed", message, is_specific=False)
