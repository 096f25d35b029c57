"""A trained policy as two pure functions, for a user's own `jit`, `vmap` and `scan`."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dt_jax.common.errors import UserError
from dt_jax.common.flatten import iterate_leaves
from dt_jax.inference.checkpoint_selection import get_deployed_normalizer
from dt_jax.inference.input_validation import check_has_mask
from dt_jax.inference.model import Model, as_run
from dt_jax.inference.saved_run import SavedRun
from dt_jax.rollout.policy_state import (
    PolicyState,
    create_policy_state,
    replace_actions,
    select_actions,
)


class PurePolicy:
    """A policy for one episode, in the user's units. `jax.vmap` its functions for a batch."""

    def __init__(self, run: SavedRun) -> None:
        self._run, self._policy = run, run.policy
        self._normalizer = get_deployed_normalizer(run)
        self._params = jax.tree.map(jnp.asarray, self._policy.prepare(run.state.params))

    def init(self, key: Array, target_return: Array | float | None = None) -> PolicyState:
        """Starts an episode.

        Args:
            key: The source of all the policy's randomness in the episode.
            target_return: The return to condition on. The default is the run's.

        Returns:
            The state to pass to `step`.
        """
        target = (self._run.target_return or 0.0) if target_return is None else target_return
        keys = jax.random.bits(key, (1, 2), jnp.uint32)
        return create_policy_state(self._policy, self._normalizer, keys, target)

    def step(
        self,
        state: PolicyState,
        observation: Any,
        reward: Array | float = 0.0,
        *,
        goal: Array | None = None,
        allowed: Array | None = None,
        executed: Array | None = None,
    ) -> tuple[PolicyState, Array]:
        """Selects the next action.

        Args:
            state: From `init`, or from the previous `step`.
            observation: An array, or a dict or tuple of arrays.
            reward: The previous step's reward. An episode's first step ignores it.
            goal: The goal [G] of a goal-conditioned policy, in place of its default.
            allowed: The action mask [C], which is false for each discrete action to exclude.
            executed: The previous step's action, as for `act`.

        Returns:
            The new state, and the action. A dict or tuple action is one flat vector.

        Raises:
            UserError: If `observation` does not fit, or a required `goal` or `allowed` is missing.
        """
        normalizer = self._normalizer
        if goal is None and normalizer.goal.is_required:
            raise UserError("This policy has no default goal. Pass goal= to each step.")
        if goal is not None and normalizer.goal.achieved is None:
            raise UserError(
                "goal was given, and this policy was trained with no data.achieved_goal."
            )
        check_has_mask(allowed, normalizer)
        if allowed is not None and not normalizer.action_space.mask_size:
            raise UserError("allowed was given, and this policy has no discrete actions.")
        if executed is not None:
            state = replace_actions(
                normalizer, state, jnp.asarray(executed, jnp.float32).reshape(1, -1)
            )
        state, actions = select_actions(
            self._policy,
            self._params,
            normalizer,
            state,
            self._flatten_observation(observation)[None],
            jnp.asarray(reward, jnp.float32).reshape(1),
            None if goal is None else jnp.asarray(goal, jnp.float32).reshape(1, -1),
            None if allowed is None else jnp.asarray(allowed, bool).reshape(1, -1),
        )
        shape = self._run.action_shape if self._run.schema.action_form == "vector" else -1
        dtype = jax.dtypes.canonicalize_dtype(normalizer.action_space.dtype)
        return state, actions.reshape(shape).astype(dtype)

    def _flatten_observation(self, observation: Any) -> Array:
        leaves = {name: jnp.asarray(leaf).ravel() for name, leaf in iterate_leaves(observation)}
        if isinstance(observation, Mapping) and (fields := dict(self._run.fields)):
            if (
                not (sizes := {name: leaf.size for name, leaf in leaves.items()}).items()
                >= fields.items()
            ):
                raise UserError(f"observation has the fields {sizes}, and the policy has {fields}.")
            leaves = {name: leaves[name] for name in fields}
        vector = jnp.concatenate(list(leaves.values())).astype(jnp.float32)
        if vector.size != (size := self._normalizer.observation_space.size):
            raise UserError(
                f"observation has {vector.size} values, not {size}. Use jax.vmap for a batch."
            )
        return vector


def make_policy(model: Model | str | os.PathLike[str]) -> PurePolicy:
    """Returns a policy whose `init` and `step` work under `jit`, `vmap` and `scan`.

    Args:
        model: A model, or a run directory.

    Returns:
        The policy, with the model's parameters as constants.

    Raises:
        UserError: If `model` cannot be opened, or its actions are ids too large for 32 bits.
    """
    run = as_run(model)
    if run.normalizer.action_space.has_long_ids:
        raise UserError("This policy's actions are ids that 32 bits cannot hold. Use load_policy.")
    return PurePolicy(run)
