"""The declaration of a method, and the problem description that it is built from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dt_jax.common.action_limits import ActionLimits
from dt_jax.common.agent import Agent, Phase, Policy
from dt_jax.common.batch import GoalSpec
from dt_jax.common.spaces import ActionSpace, ObservationSpace
from dt_jax.common.types import Params
from dt_jax.config.scales import Changes
from dt_jax.config.settings import Settings
from dt_jax.data.episodes import Episodes
from dt_jax.models.transformer import TransformerConfig
from dt_jax.optimizers.optimizer import Optimizer


@dataclass(frozen=True)
class Problem:
    """What a run derives from its data, environment and config, to build an agent from."""

    observation_space: ObservationSpace  # whose size counts any memory
    action_space: ActionSpace  # in normalized units; mixed only if `Method.takes_mixed`
    longest_episode: int
    optimizer: Optimizer
    transformer: TransformerConfig | None
    goal: GoalSpec | None = None  # for a method that `takes_goal`, if the config names one
    has_rewards: bool = True  # whether the offline data does
    limits: ActionLimits | None = None  # which a method may learn within; the run enforces them

    @property
    def observation_size(self) -> int:
        return self.observation_space.size

    @property
    def action_size(self) -> int:
        return self.action_space.size

    @property
    def choices(self) -> int:
        return self.action_space.choices

    @property
    def frames(self) -> ObservationSpace:
        """What `MLP` and `TwinQ` take."""
        return self.observation_space

    @property
    def mlp_arguments(self) -> tuple[ObservationSpace, ActionSpace, Optimizer]:
        """The leading fields of the agents that have no transformer."""
        return self.observation_space, self.action_space, self.optimizer

    def get_transformer_arguments(self, context: int, play_context: int) -> dict[str, Any]:
        """Returns the fields that the agents with a transformer have in common."""
        return {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "transformer": self.transformer,
            "optimizer": self.optimizer,
            "context": context,
            "play_context": min(play_context, context),
        }


def allocate_updates(updates: int, *phases: Phase) -> tuple[Phase, ...]:
    """Fits `phases` into `updates`. The last gets the remainder, and alone is evaluated."""
    limited = []
    for phase in phases[:-1]:
        limited.append(replace(phase, updates=min(phase.updates, updates), is_scored=False))
        updates -= limited[-1].updates
    return (*limited, replace(phases[-1], updates=updates))


def map_policies(phase: Phase, transform: Callable[[Policy], Policy]) -> Phase:
    """Returns `phase` with `transform` applied to each of its policies."""
    if collection := phase.collection:
        evaluation, alternate = collection.candidate_evaluation, collection.alternate
        collection = replace(
            collection,
            policy=transform(collection.policy),
            alternate=alternate and transform(alternate),
            candidate_evaluation=evaluation
            and replace(evaluation, candidate=transform(evaluation.candidate)),
        )
    return replace(phase, policy=transform(phase.policy), collection=collection)


@dataclass(frozen=True, kw_only=True, eq=False)
class Method[SettingsT: Settings]:
    """The declaration of a method: its settings, its builder and the tasks that it supports.

    `docs/extending.md` describes each public argument.
    """

    name: str
    title: str
    settings: type[SettingsT]
    build: Callable[[SettingsT, Problem], Agent]
    # For an outside method, what a built-in one has in its file of `configs/`.
    scales: Mapping[str, Changes] = field(default_factory=dict)

    # What it needs of data and environment.
    offline: Literal["none", "reward-free", "rewarded", "optional"] = "rewarded"  # as to rewards
    online: Literal["none", "optional", "required"] = "none"
    takes_target: bool = False
    takes_images: bool = False  # and stacks of observations
    takes_discrete: bool = True
    takes_continuous: bool = True
    reward_scale: Literal["returns", "values", "none"] = "returns"  # what it brings near 1
    check: Callable[[SettingsT], None] = lambda settings: None  # raises UserError

    # The rest serve the package's own methods, and are no part of the public interface.
    needs_simulator: bool = False
    takes_mixed: bool = False  # whether it can give each column of an action its own head
    takes_allowed: bool = False  # whether it keeps to a window's `allowed`
    takes_goal: bool = False  # in a way of its own, and not as `goal_seeking` hands it one
    normalizes_observations: bool = True
    buffer_starts_with_data: Callable[[SettingsT], bool] = lambda settings: False
    # Config values to fix at the first start, given the target, any parameters of `init_from` and
    # the data.
    derive: Callable[[SettingsT, float | None, Params | None, Episodes | None], Changes] = (
        lambda *_: {}
    )
    architecture_keys: tuple[str, ...] = ()  # which a run must share with its `init_from`
    # Groups of weights that belong to one task, which a run does not take from its `init_from`.
    task_groups: Callable[[SettingsT], tuple[str, ...]] = lambda settings: ()

    def defaults(self) -> SettingsT:
        """The settings before any scale changes them."""
        return self.settings(method=self.name)
