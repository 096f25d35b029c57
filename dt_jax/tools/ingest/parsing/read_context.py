"""The options and the messages of one read of a source."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from dt_jax.common.errors import UserError, suggest_alternative
from dt_jax.config.columns import ColumnsConfig
from dt_jax.config.settings import DataConfig
from dt_jax.data.column_names import split_patterns
from dt_jax.tools.ingest.issues import REPAIRS, Issue
from dt_jax.tools.ingest.parsing.categories import Vocabulary
from dt_jax.tools.ingest.parsing.column_roles import Roles, find_roles
from dt_jax.tools.ingest.parsing.layouts import Layout, detect_layout


@dataclass
class ReadContext:
    columns: ColumnsConfig = ColumnsConfig()
    episode_length: int | None = None
    split_every: int | None = None
    fills_empty_cells: bool = False
    mend: Sequence[str] = ()
    keep: Sequence[str] = ()  # which may hold "all"
    na_values: Sequence[str] = ()
    ignores_rewards: bool = False  # since a function will replace them
    drops_tail: bool = False  # an unfinished last episode
    history: Any = None  # a `StepHistory` of the earlier sources or batches, if there are several
    notes: list[str] = field(default_factory=list)  # what was read
    warnings: list[str] = field(default_factory=list)  # what was repaired
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    _roles: dict[tuple[object, ...], Roles] = field(default_factory=dict)

    @classmethod
    def from_config(cls, data: DataConfig, **fields: Any) -> Self:
        mend, keep = (text.replace(",", " ").lower().split() for text in (data.mend, data.keep))
        options = data.columns, data.episode_length, data.split_every, data.missing == "previous"
        return cls(*options, mend, keep, split_patterns(data.na_values), **fields)

    def __post_init__(self) -> None:
        for key, names in (("mend", self.mend), ("keep", self.keep)):
            known = [name for name, repair in REPAIRS.items() if repair or key == "keep"]
            for name in set(names) - {*known, *["all"] * (key == "keep")}:
                raise UserError(
                    f"data.{key} cannot name {name!r}. {suggest_alternative(name, known)}"
                )
        for name in set(self.mend) & set(self.keep):
            raise UserError(f"data.mend and data.keep both name {name}. Choose one.")

    def get_roles(self, names: Sequence[str], layout: Layout | None = None) -> Roles:
        layout = layout or detect_layout(names)
        if (key := (layout.tool, *names)) not in self._roles:
            # A run of release 0.1.0 has data.keep=all, and must find the data that it had.
            unread = {"time_limits": ""} if "all" in self.keep else {}
            self._roles[key] = find_roles(names, self.columns, {**layout.names, **unread})
        return self._roles[key]

    def is_ignored(self, name: str) -> bool:
        return name in self.keep or ("all" in self.keep and name not in self.mend)

    def resolve_issue(self, issue: Issue) -> bool:
        """Runs the issue's repair if `data.mend` names it, and returns whether it did.

        Raises:
            UserError: If the issue is specific, and neither `data.mend` nor `data.keep` names it.
        """
        name, repair = issue.name, REPAIRS[issue.name]
        if name in self.mend:
            self.warnings.append(f"{issue.message} As data.mend={name} asks, we {repair}.")
            issue.repair()
        elif issue.is_specific and not self.is_ignored(name):
            raise UserError(
                issue.message
                + f" To {repair}, add {self.format_flag('mend', name)}." * bool(repair)
                + f" If the data is right as it stands, add {self.format_flag('keep', name)}."
            )
        return name in self.mend

    def resolve_issues(self, issues: Iterable[Issue]) -> None:
        for issue in list(issues):  # so that the check ends before a repair changes its input
            self.resolve_issue(issue)

    def format_flag(self, key: str, name: str) -> str:
        """Includes what the key already names, since a flag replaces its value."""
        return f"--config.data.{key}={','.join([*getattr(self, key), name])}"
