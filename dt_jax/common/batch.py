"""Batches of trajectory windows, and their specification.

In shapes, B is the batch size, K the context length, O the observation size, A the action size and
Z the latent size.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

# Episodes are sampled in proportion to their length; or so that the ten bins of the return's range
# are equally likely; or in proportion to this power of their return above the minimum.
Weighting = Literal["length", "balanced"] | float


class Window(NamedTuple):
    """K consecutive normalized steps: a training sample, or a policy's context.

    Short windows are padded on the left, and a short future on the right. A transition has K = 1.

    Attributes:
        observations: [B, K, O], or [B, K, S * O] if stacked.
        actions: [B, K, A] within [-1, 1], or a discrete action's index.
        returns: [B, K], the return-to-go.
        timesteps: [B, K] int32, the step within its episode.
        mask: [B, K] bool, false on padding.
        latents: [B, K, Z], the latent that a policy chose at each step.
        rewards: [B, K], in transitions.
        next_observations: [B, K, O], in transitions.
        terminals: [B, K] bool, in transitions: true where nothing follows. A timeout is false.
        future: The steps that come next, K unless the spec says otherwise.
        later_observations: [B, K, O], a hindsight goal.
        goals: [B, K, G], set for one inference call.
        allowed: [B, K, F] bool, the action mask in feature layout.
        next_allowed: [B, K, F] bool, in transitions.
        previous_actions: [B, K, A], under a rate limit. They are NaN at an episode's first step.
    """

    observations: Array
    actions: Array
    returns: Array
    timesteps: Array
    mask: Array
    latents: Array | None = None
    rewards: Array | None = None
    next_observations: Array | None = None
    terminals: Array | None = None
    future: "Window | None" = None
    later_observations: Array | None = None
    goals: Array | None = None
    allowed: Array | None = None
    next_allowed: Array | None = None
    previous_actions: Array | None = None

    def get_previous_action(self) -> Array | None:
        """Returns the action [B, A] before the newest step, if the window has that field."""
        return None if self.previous_actions is None else self.previous_actions[:, -1]

    def with_last_action(self, action: Array) -> "Window":
        """This window with `action` [B, A] in its newest step."""
        return self._replace(actions=self.actions.at[:, -1].set(action))


@dataclass(frozen=True)
class GoalSpec:
    """The G observation columns whose later values serve as hindsight goals."""

    observation_size: int
    achieved: tuple[int, ...]  # their columns
    # At inference the goal is the observation's columns `desired`, times `gains`, plus `offsets`.
    desired: tuple[int, ...]
    gains: tuple[float, ...]
    offsets: tuple[float, ...]
    radius: float  # the success threshold, as a root mean square in normalized units

    def get_achieved_goals(self, observations: Array) -> Array:
        """Returns the achieved goals [..., G] in the newest of `observations` [..., S * O]."""
        return observations[..., -self.observation_size :][..., self.achieved].astype(jnp.float32)

    def is_reached(self, observations: Array, goals: Array) -> Array:
        return jnp.square(self.get_achieved_goals(observations) - goals).mean(-1) < self.radius**2

    def get_goals(self, window: Window) -> Array:
        """Returns the goals [B, K, G]: explicit, else hindsight, else desired."""
        if window.goals is not None:
            return window.goals
        if window.later_observations is not None:
            return self.get_achieved_goals(window.later_observations)
        newest = window.observations[..., -self.observation_size :]
        desired = jnp.stack([newest[..., column] for column in self.desired], axis=-1)
        return desired * jnp.array(self.gains) + jnp.array(self.offsets)


def shift_stack(stacks: Array, newest: Array) -> Array:
    """Drops the oldest observation of `stacks` [..., S * O], and appends `newest` [..., O]."""
    if stacks.shape == newest.shape:
        return newest
    return jnp.concatenate([stacks[..., newest.shape[-1] :], newest], axis=-1)


def create_empty_window(
    batch_size: int, step_count: int, observation_size: int, action_size: int, latent_size: int = 0
) -> Window:
    """Returns a window in which every step is padding."""
    return Window(
        observations=jnp.zeros((batch_size, step_count, observation_size)),
        actions=jnp.zeros((batch_size, step_count, action_size)),
        returns=jnp.zeros((batch_size, step_count)),
        timesteps=jnp.zeros((batch_size, step_count), jnp.int32),
        mask=jnp.zeros((batch_size, step_count), bool),
        latents=jnp.zeros((batch_size, step_count, latent_size)) if latent_size else None,
    )


@dataclass(frozen=True)
class WindowSpec:
    """The windows that a loss needs.

    Attributes:
        steps: K, the steps in a window.
        future: Whether to add the next K steps, with the same fields.
        transitions: Whether to fill `rewards`, `next_observations` and `terminals`.
        weighting: "length" samples episodes by their length, and a number by that power of their
            return above the minimum.
        stack: The number S of consecutive observations in one input.
    """

    steps: int
    future: bool = False
    transitions: bool = False
    weighting: Weighting = "length"
    stack: int = 1
    ends_with_episode: bool = False  # whether every window ends where its episode does
    hindsight: bool = False  # whether to fill later_observations
    future_steps: int = 0  # 0 means `steps`
    near_goal_fraction: float = 0.0  # sampled at a log-uniform distance
    random_goal_fraction: float = 0.0  # sampled from the whole dataset
    previous_actions: bool = False  # whether to fill that field

    @property
    def future_length(self) -> int:
        """The number of future steps that are sampled."""
        return self.future * (self.future_steps or self.steps)

    def with_goals(self) -> "WindowSpec":
        """Returns this spec with hindsight goals.

        Only value functions can learn from a random goal. A log-uniform distance needs no time
        scale.
        """
        near, random = (0.5, 0.3) if self.transitions else (0.0, 0.0)
        return replace(self, hindsight=True, near_goal_fraction=near, random_goal_fraction=random)
