"""Applies a function to every window that an agent's losses and policies receive."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dt_jax.algorithms.base import map_policies
from dt_jax.common.agent import Objective, Phase, Policy
from dt_jax.common.batch import Window, WindowSpec
from dt_jax.common.types import Params

WindowTransform = Callable[[Window], Window]  # must be hashable, and compare by value


def transform_phase(
    phase: Phase,
    transform: WindowTransform,
    get_spec: Callable[[WindowSpec], WindowSpec] = lambda spec: spec,
) -> Phase:
    """Returns `phase`, with `transform` before each function that takes a window.

    Args:
        phase: A phase of the wrapped agent.
        transform: Maps a sampled window, or a policy's context, to the agent's input.
        get_spec: Maps the windows that the agent needs to those that must be sampled.
    """

    def wrap_objective(objective: Objective) -> Objective:
        return replace(
            objective,
            window=get_spec(objective.window),
            loss=_TransformedFunction(objective.loss, transform),
            statistics=objective.statistics
            and _TransformedFunction(objective.statistics, transform),
            then=objective.then and wrap_objective(objective.then),
        )

    def wrap_policy(policy: Policy) -> Policy:
        return replace(policy, choose=_TransformedSelector(policy.choose, transform))

    relabel = phase.relabel and _TransformedFunction(phase.relabel, transform)
    wrapped = replace(phase, objective=wrap_objective(phase.objective), relabel=relabel)
    return map_policies(wrapped, wrap_policy)


@dataclass(frozen=True)
class _TransformedFunction:
    """Unlike a closure, it compares by value, so its objective is compiled only once."""

    function: Callable[..., Any]
    transform: WindowTransform

    def __call__(self, params: Params, window: Window, *arguments: Any) -> Any:
        return self.function(params, self.transform(window), *arguments)


class _TransformedSelector(_TransformedFunction):
    def __call__(self, params: Params, window: Window, *arguments: Any) -> Window:
        result = super().__call__(params, window, *arguments)
        return window._replace(actions=result.actions, latents=result.latents)
