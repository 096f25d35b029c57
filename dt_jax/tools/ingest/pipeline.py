"""From a source's table of rows to its episodes. Every format, in memory or in batches, takes it.

A `check_*` function only finds issues. Every other step does what the source's layout or a config
key specifies, or drops rows that cannot be steps.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from dt_jax.data.episodes import Episodes
from dt_jax.tools.ingest.issues import Issue
from dt_jax.tools.ingest.parsing.array_groups import ArrayGroup
from dt_jax.tools.ingest.parsing.build_table import build_step_table
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from dt_jax.tools.ingest.parsing.step_table import StepTable
from dt_jax.tools.ingest.validation import (
    clocks,
    duplicates,
    episode_boundaries,
    episode_ids,
    extra_rows,
    missing_values,
    padding,
    rewards,
    row_order,
    values,
)

MAX_MESSAGE_COUNT = 12
_STEPS: tuple[Callable[[StepTable, ReadContext], Iterable[Issue] | None], ...] = (
    # The rows as they were read.
    episode_boundaries.align_observations,
    extra_rows.check_totals,
    padding.drop_masked_padding,
    padding.check_padding,
    values.check_reward_terms,
    rewards.sum_terms,
    episode_boundaries.parse_flags,
    # Their order.
    clocks.require_clock,
    episode_ids.check_spellings,
    clocks.unwrap_time_of_day,
    clocks.check_time_order,
    duplicates.hash_steps,
    duplicates.check_overlaps,
    clocks.unwrap_daylight_saving,
    row_order.check_interleaving,
    row_order.sort_rows,
    row_order.check_ring_buffer,
    episode_ids.split_at_reused_ids,
    episode_ids.check_shared_ids,
    duplicates.check_repeated_rows,
    # The boundaries of episodes, or of streams.
    episode_boundaries.move_flags_to_last_rows,
    episode_boundaries.check_late_flags,
    episode_boundaries.check_inner_flags,
    episode_boundaries.check_stray_flags,
    episode_boundaries.split_at_flags,
    episode_boundaries.check_flag_runs,
    episode_boundaries.check_breaks,
    episode_boundaries.check_lengths,
    episode_boundaries.finish_episodes,
    episode_ids.check_split_episodes,
    extra_rows.check_last_rewards,
    extra_rows.drop_extra_rows,
    extra_rows.check_dummy_rows,
    extra_rows.check_reset_rows,
    # The cells.
    rewards.select_cells,
    values.check_next_columns,
    values.check_error_codes,
    rewards.apply_sign,
    rewards.check_cost,
    missing_values.fill_actions_and_rewards,
    rewards.mark_unlabelled,
    missing_values.drop_incomplete_steps,
    clocks.check_gaps,
    clocks.split_at_gaps,
    missing_values.fill_observations,
)


def parse_episodes(batches: Iterable[list[ArrayGroup]], context: ReadContext) -> Episodes:
    table = build_step_table(batches, context)
    episodes = build_episodes(table, context)
    if "hash" in table:
        context.history.add_steps(np.sort(table["hash"]))
    return episodes


def build_episodes(table: StepTable, context: ReadContext) -> Episodes:
    """Leaves `table` with one row for each step, in the order of the episodes."""
    for step in _STEPS:
        context.resolve_issues(step(table, context) or ())

    last_rows, final, layout = np.flatnonzero(table.is_last), None, table.vector_layout
    if (next_indices := table["next_index"][last_rows]).min() >= 0:
        final = table.get_observations(next_indices).astype(table.extra_observations.dtype)
        if context.fills_empty_cells or "error_codes" in context.mend:
            final = np.where(np.isnan(final), table.observations[last_rows], final)
    episodes = Episodes(
        table.observations,
        table["actions"],
        table.columns.get("rewards"),
        np.diff(last_rows, prepend=-1),
        table["terminals"][last_rows],
        final,
        fields=layout.fields,
        names=[table.ids[i] for i in table["episode"][last_rows]] if "episode" in table else None,
        image_shape=layout.image_shape,
        schema=layout.schema,
        labelled=table.columns.get("labelled"),
        allowed=values.parse_action_masks(table),
    )
    if table.has_dates and "clock" in table:
        first, last = map(table.format_time, (table["clock"].min(), table["clock"].max()))
        context.notes.append(f"Its times run from {first} to {last}.")
    episodes = context.vocabulary.encode_categories(episodes, context.resolve_issue)
    notes, warnings = (tuple(dict.fromkeys(texts)) for texts in (context.notes, context.warnings))
    return replace(episodes, notes=notes[:MAX_MESSAGE_COUNT], warnings=warnings[:MAX_MESSAGE_COUNT])
