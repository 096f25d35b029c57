"""The interface between a method and the training loop."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jax import Array

from dt_jax.common.action_limits import ActionLimits
from dt_jax.common.batch import Window, WindowSpec
from dt_jax.common.rng import Noise
from dt_jax.common.types import Metrics, Params


class TrainState(NamedTuple):
    """The parameters and optimizer states: everything that an update changes."""

    params: Params
    optimizers: dict[str, Any]  # each optimizer's step count and moments, by name


@dataclass(frozen=True)
class Policy:
    """A policy as a pure function. Parameters are an argument, so new ones need no compilation.

    Attributes:
        choose: Maps `(params, window, noise)` to the window with its last action filled in, and its
            last latent if the policy has one.
        context: The number of steps in the window.
        latent_size: The size Z of the latent that is kept for each step.
        prepare: Transforms the parameters once, before any call of `choose`.
        stack: The number S of consecutive observations in one input.
        recall: Returns the history features [B, M] after the window's last step. They are appended
            to the next observation.
        limits: The limits to which each selected action is clipped.
    """

    choose: Callable[[Params, Window, Noise], Window]
    context: int
    latent_size: int = 0
    prepare: Callable[[Params], Params] = dict
    stack: int = 1
    # Set only by wrappers.
    recall: Callable[[Window], Array] | None = None
    limits: ActionLimits | None = None

    @property
    def has_rate_limit(self) -> bool:
        return self.limits is not None and self.limits.has_rate_limit


@dataclass(frozen=True)
class Objective:
    """A loss, the windows that it is computed on, and the update that minimizes it.

    Attributes:
        window: The windows to sample.
        loss: Maps `(params, window, noise)` to a loss and metrics, all [B, K]. The train step
            averages them over the unpadded steps of the global batch.
        update: Applies the gradients of the groups in `trains`.
        trains: The parameter groups to differentiate. No other group receives a gradient.
        prepare: Transforms the parameters once per update, differentiably.
        whole_batch: Whether the loss compares rows, so that the batch must not be sharded.
        statistics: Returns per-step values whose means over the global batch become the fourth
            argument of `loss`, without a gradient.
        then: An objective that is minimized next, on the same windows, with the new parameters.
        then_every: The interval of `then`, in updates.
        track: Stores the means of `statistics` in the state, after the update.
    """

    window: WindowSpec
    loss: Callable[..., tuple[Array, Metrics]]
    update: Callable[[TrainState, Params], TrainState]
    trains: tuple[str, ...]
    prepare: Callable[[Params], Params] = dict
    whole_batch: bool = False
    statistics: Callable[[Params, Window, Noise], Metrics] | None = None
    then: "Objective | None" = None
    then_every: int = 1
    track: Callable[[TrainState, Metrics], TrainState] | None = None


@dataclass(frozen=True)
class CandidateEvaluation:
    """Episodes in which candidate parameters must beat the deployed ones to replace them.

    The episodes count as online steps, and are added to the replay buffer.
    """

    candidate: Policy
    promote: Callable[[Params], Params]  # copies the candidate's parameters to the deployed ones
    episodes: int  # per half; a candidate that trails after the first half is rejected
    steps_between: int
    last_from: int  # the environment step from which the final evaluation is due


@dataclass(frozen=True)
class Collection:
    """How a phase collects episodes, and how many updates on the buffer follow from them.

    Attributes:
        until_steps: The environment steps of the whole run at which the phase ends.
        episodes: The number that are collected in parallel.
        updates_per_step: It may be below 1.
    """

    policy: Policy
    until_steps: int
    episodes: int
    updates_per_episode: int = 0
    updates_per_step: float = 0
    max_episodes: int | None = None  # ends the phase before `until_steps`
    target_return: float | None = None  # in the user's units; None is the evaluation's
    candidate_evaluation: CandidateEvaluation | None = None
    alternate: Policy | None = None  # replaces `policy` in every second round


@dataclass(frozen=True)
class Phase:
    """One stage of a run. Without a `collection`, it trains on the offline data.

    `relabel(params, episodes)` runs once, when the phase begins. It receives the offline episodes
    as windows [B, T] with their transitions, and returns the returns-to-go [B, T] that replace the
    stored ones for the rest of the run.

    Attributes:
        policy: The policy that is evaluated and deployed.
        updates: The updates to make after any collection has ended.
        is_scored: False if the phase does not train its policy, which is then not evaluated.
        begin: Transforms the parameters when the phase begins.
    """

    name: str
    objective: Objective
    policy: Policy
    updates: int = 0
    collection: Collection | None = None
    is_scored: bool = True
    relabel: Callable[[Params, Window], Array] | None = None
    begin: Callable[[Params], Params] | None = None
    counts_in_decay: bool = True  # whether the phase advances the learning-rate schedule


@dataclass(frozen=True)
class Budget:
    """How long a run's phases last."""

    offline_updates: int
    env_steps: int  # warm-up included
    warmup_steps: int
    warmup_episodes: int  # collected in parallel during the warm-up
    parallel_episodes: int  # collected in parallel after the warm-up


class Agent(Hashable, Protocol):
    """A method, once built: a frozen dataclass of hyperparameters that holds no arrays."""

    def init(self, key: Array) -> TrainState:
        """Returns initial parameters and optimizer states."""

    def phases(self, budget: Budget) -> tuple[Phase, ...]:
        """Returns the method's phases, in order."""
