"""Data issues: signs that a source does not mean what it says.

A check finds issues and changes nothing. An issue raises an error, unless `data.mend` names it,
which runs its repair, or `data.keep` does, which loads the data unchanged.
"""

from collections.abc import Callable
from typing import NamedTuple

# Each issue's name, and what its repair does. One without a description has no repair.
REPAIRS = {
    "action_bounds": "",
    "breaks": "end an episode at each of those rows",
    "copies": "drop the duplicates",
    "cost": "negate the rewards",
    "decimals": "read it as a thousands separator",
    "disallowed": "",
    "dummy_rows": "pair each action with the observation in the row before it",
    "empty_actions": "repeat the action before each empty one",
    "empty_cells": "drop the steps that cannot be filled",
    "empty_rewards": "count each empty reward as 0",
    "error_codes": "treat those values as empty, and repeat the previous observation there",
    "flag_runs": "end each episode at its first flag, and drop the rest of the run",
    "gaps": "join the rows on both sides of every gap",
    "inner_flags": "begin a new episode after each of those flags",
    "last_rewards": "add them to their episodes",
    "late_flags": "end each episode on the row before its flag",
    "long_episodes": "split them at that length",
    "next_columns": "",
    "outliers": "clip each column's outliers to its middle 99%",
    "padding": "drop those rows",
    "reset_rows": "drop those rows",
    "row_order": "reorder the rows",
    "shared_ids": "read each run of rows as an episode of its own",
    "short_gaps": "join the rows on both sides of those gaps",
    "short_streams": "",
    "single_steps": "",
    "spellings": "merge them",
    "split_episodes": "",
    "stray_flags": "ignore those flags",
    "time_first": "read the first axis as time",
    "time_order": "leave the rows in the order of the file",
    "totals": "drop the totals",
    "unnamed_order": "",
    "unread_files": "",
}


class Issue(NamedTuple):
    name: str  # a key of `REPAIRS`
    message: str  # whole sentences, which name the rows
    repair: Callable[[], object] = lambda: None
    # False if valid data can look the same. It then raises no error, but can still be repaired.
    is_specific: object = True
