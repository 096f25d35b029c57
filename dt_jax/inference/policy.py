"""A run's policy, for use in the user's own environment loop."""

import numbers
import os
from collections.abc import Mapping
from typing import Any, overload

import jax
import numpy as np

from dt_jax.checkpoints.migrations import upgrade_policy_state
from dt_jax.checkpoints.storage import Checkpoint
from dt_jax.common.errors import UserError
from dt_jax.common.flatten import split_batch
from dt_jax.common.types import Params
from dt_jax.inference.checkpoint_selection import get_deployed_normalizer, open_deployed_run
from dt_jax.inference.goals import parse_goals
from dt_jax.inference.input_validation import (
    check_has_mask,
    normalize_structure,
    parse_action_masks,
)
from dt_jax.inference.ood_detection import OodDetector
from dt_jax.inference.saved_run import SavedRun
from dt_jax.rollout.actor import BatchedActor, EpisodeSeeds
from dt_jax.rollout.runner import select_inference_devices
from dt_jax.runtime import devices


class _BasePolicy:
    """A trained policy in a batch of episodes: raw observations in, raw actions out."""

    def __init__(self, run: SavedRun, count: int) -> None:
        # Only what acting needs is kept, so that a pickle is small.
        arrays = {name: run.checkpoint.arrays[name] for name in ("params", "scaling")}
        self._run = SavedRun(run.number, Checkpoint(arrays, run.checkpoint.record))
        self._normalizer, self._fields, self._action_shape = (
            run.normalizer,
            run.fields,
            run.action_shape,
        )
        policy, params = run.policy, arrays["params"]
        device = select_inference_devices(policy, params, count)[0]
        params = jax.device_put(params, device)
        self._actor = BatchedActor(policy, params, get_deployed_normalizer(run), count, device)
        self._episode_count = 0  # each episode has its own random keys
        # The targets of the episodes that have been reset, and have not yet acted, by slot.
        self._pending_targets = dict.fromkeys(range(count), run.target_return or 0.0)
        self._count, self._schema = count, run.schema
        self._has_rate_limit = policy.has_rate_limit
        self._ood_detector = OodDetector.from_normalizer(run.normalizer, run.fields, run.schema)
        self._observations: np.ndarray | None = None  # the latest observations
        self._goals: dict[int, np.ndarray] = {}  # of the episodes that were given one, by slot

    @property
    def params(self) -> Params:
        """A copy of the weights, as nested dicts of NumPy arrays."""
        return jax.tree.map(np.array, self._run.checkpoint.arrays["params"])

    def __reduce__(self) -> tuple[Any, ...]:
        state = {
            **self._run.checkpoint._asdict(),
            "slot_count": self._count,
            "episode_count": self._episode_count,
            "pending_targets": dict(self._pending_targets),
            "actor": self._actor.get_state(),
            "observations": self._observations,
            "goals": dict(self._goals),
        }
        return restore_policy, (isinstance(self, BatchedPolicy), state)

    def __setstate__(self, state: dict[str, Any] | tuple[Any, ...]) -> None:
        devices.configure_jax()
        state = upgrade_policy_state(state)
        checkpoint = Checkpoint(state["arrays"], state["record"])
        _BasePolicy.__init__(self, SavedRun(0, checkpoint), state["slot_count"])
        self._episode_count, self._pending_targets = (
            state["episode_count"],
            state["pending_targets"],
        )
        self._observations, self._goals = state["observations"], state["goals"]
        self._actor.set_state(state["actor"])

    def _reset_episodes(self, slots: list[int], target_return: Any, goal: Any) -> None:
        if target_return is None:
            target_return = self._run.target_return or 0.0
        targets = _broadcast_floats(target_return, "target_return", len(slots))
        if not np.isfinite(targets).all():
            raise UserError(f"target_return must be finite, not {target_return}.")
        goals = () if goal is None else parse_goals(goal, self._run, len(slots))
        self._goals = {
            slot: old_goal for slot, old_goal in self._goals.items() if slot not in slots
        }
        self._goals |= zip(slots, np.array(goals), strict=False)
        self._pending_targets |= zip(slots, targets.tolist(), strict=True)

    def _flatten_observation(self, observation: Any) -> np.ndarray:
        observation = normalize_structure(observation, self._run)
        vector = self._schema.flatten_observation(observation, self._fields)
        size = self._normalizer.observation_space.size
        if vector.dtype.kind not in "fiub":
            raise UserError(
                f"The observation holds text or None where the data has numbers: {observation!r}."
            )
        if vector.size != size:
            raise UserError(f"The observation has {vector.size} numbers, not {size}.")
        return vector

    def _compute_actions(
        self, observations: np.ndarray, rewards: Any, executed: Any, allowed: Any
    ) -> np.ndarray:
        """The state changes only if all the arguments are valid."""
        rewards, resetting = (
            _broadcast_floats(rewards, "reward", self._count),
            sorted(self._pending_targets),
        )
        if not np.isfinite(observations.sum() + rewards.sum()):
            raise UserError("The observation or the reward holds NaN or infinity.")
        if self._normalizer.goal.is_required and len(self._goals) < self._count:
            raise UserError("This policy needs a goal. Start each episode with reset(goal=...).")
        check_has_mask(allowed, self._normalizer)
        masks = None if allowed is None else parse_action_masks(allowed, self._run, self._count)
        # A first step has no previous action in its context, so only a rate limit reads that.
        if executed is not None and (len(resetting) < self._count or self._has_rate_limit):
            executed = self._parse_executed(executed, resetting)
        else:
            executed = None
        if resetting:
            episodes = range(self._episode_count, self._episode_count + len(resetting))
            keys = EpisodeSeeds.from_seed(self._run.settings.seed, "evaluation", episodes).policy
            for slot, key in zip(resetting, keys, strict=True):
                self._actor.start_episode(slot, key, self._pending_targets.pop(slot))
            self._episode_count = episodes.stop
            rewards[resetting] = 0  # a first step has no previous reward
        if executed is not None:
            self._actor.replace_actions(executed)
        goals = None
        if self._goals:
            goals = np.full((self._count, len(self._normalizer.goal.achieved)), np.nan)
            goals[list(self._goals)] = list(self._goals.values())
        actions, self._observations = (
            self._actor.act(observations, rewards, goals, masks),
            observations,
        )
        return actions

    def _list_ood_fields(self) -> list[list[str]]:
        if self._observations is None:
            return [[] for _ in range(self._count)]
        names, masks = self._ood_detector.names, self._ood_detector.flag_fields(self._observations)
        return [[names[index] for index in np.flatnonzero(row)] for row in masks]

    def _parse_executed(self, executed: Any, resetting: list[int]) -> np.ndarray:
        space, size = self._normalizer.action_space, len(self._normalizer.action_space.low)
        executed = self._schema.flatten_actions(executed, self._count)
        if np.size(executed) != self._count * size:
            raise UserError(f"executed has {np.size(executed)} numbers, not {self._count * size}.")
        actions = _broadcast_floats(executed, "executed", self._count * size).reshape(
            self._count, size
        )
        if not self._has_rate_limit:
            actions[resetting] = np.nan
        is_absent = np.isin(range(self._count), resetting) & np.isnan(actions).all(axis=1)
        if not np.isfinite(present := actions[~is_absent]).all():
            raise UserError("executed holds NaN or infinity.")
        is_known = (space.encode(present)[:, space.is_discrete] >= 0).all(1)
        if not is_known.all():
            unknown = present[is_known.argmin()].squeeze().tolist()
            raise UserError(f"executed is {unknown}, which is not one of the policy's actions.")
        return actions


def _broadcast_floats(values: Any, name: str, count: int) -> np.ndarray:
    """Returns a new float array [count], from that many values or from one."""
    result = np.empty(count)
    try:
        result[:] = np.ravel(values)
    except (TypeError, ValueError) as error:
        expected = "a number" if count == 1 else f"one number or {count} of them"
        raise UserError(f"{name} must be {expected}, not {values!r}.") from error
    return result


class LoadedPolicy(_BasePolicy):
    """A trained policy for one environment."""

    def __init__(self, run: SavedRun) -> None:
        super().__init__(run, 1)

    def reset(self, target_return: float | None = None, *, goal: Any = None) -> None:
        """Starts an episode.

        Args:
            target_return: The return to condition on, in the data's units. The default is the
                run's.
            goal: The goal, as a vector or a dict by field, for a goal-conditioned policy.

        Raises:
            UserError: If `target_return` is not finite, or `goal` does not fit the policy.
        """
        self._reset_episodes([0], target_return, goal)

    def act(
        self, observation: Any, reward: float = 0.0, *, executed: Any = None, allowed: Any = None
    ) -> Any:
        """Selects the next action.

        Args:
            observation: A vector, image, dict or tuple, in the environment's units.
            reward: The previous step's reward.
            executed: The previous step's action, if it was not the one that the policy returned. At
                an episode's first step, it is the position from which a rate limit applies.
            allowed: The action mask, which is false for each discrete action to exclude.

        Returns:
            The action, in the environment's structure and units.

        Raises:
            UserError: If an argument has the wrong structure or is not finite. The episode's state
                is then unchanged.
        """
        actions = self._compute_actions(
            self._flatten_observation(observation)[None], reward, executed, allowed
        )
        if self._schema.action_form == "vector":
            return actions.reshape(-1, *self._action_shape)[0]
        return self._schema.unflatten_action(actions[0])

    @property
    def unfamiliar(self) -> list[str]:
        """The fields of the latest observation that were out of distribution."""
        return self._list_ood_fields()[0]


class BatchedPolicy(_BasePolicy):
    """A trained policy for a vector environment of N slots, each with its own episode."""

    def reset(self, target_return: Any = None, *, slots: Any = None, goal: Any = None) -> None:
        """Starts new episodes.

        Args:
            target_return: One return to condition on, or one for each of `slots`.
            slots: The indices, or a mask [N], of the environments to reset. The default is all.
            goal: One goal, or one for each of `slots`.

        Raises:
            UserError: If an argument does not fit the batch or the policy.
        """
        indices = np.arange(self._count) if slots is None else np.ravel(slots)
        if indices.dtype == bool and len(indices) == self._count:
            indices = np.flatnonzero(indices)
        if len(indices) and not (
            indices.dtype.kind in "iu" and np.isin(indices, range(self._count)).all()
        ):
            raise UserError(
                f"slots must be numbers from 0 to {self._count - 1}, or {self._count} booleans, "
                f"not {slots!r}."
            )
        self._reset_episodes(indices.tolist(), target_return, goal)

    def act(
        self, observations: Any, rewards: Any = 0.0, *, executed: Any = None, allowed: Any = None
    ) -> Any:
        """Selects the next action in each environment.

        Args:
            observations: An array [N, ...], a dict or tuple of such arrays, or a list of N.
            rewards: The previous step's rewards [N].
            executed: The previous step's actions, if they were not those that the policy returned.
                Under a rate limit, a slot that was reset has its actuator's position, or NaN.
            allowed: One action mask, or one for each environment.

        Returns:
            The actions, with N rows.

        Raises:
            UserError: If an argument has the wrong structure or is not finite.
        """
        if hasattr(observations, "columns"):  # a data frame
            observations = [row for _, row in observations.iterrows()]
        rows = (
            split_batch(observations) if isinstance(observations, Mapping | tuple) else observations
        )
        if (count_or_size := len(rows) if hasattr(rows, "__len__") else 1) != self._count:
            raise UserError(f"There are {count_or_size} observations for a batch of {self._count}.")
        vectors = np.stack([self._flatten_observation(row) for row in rows])
        actions = self._compute_actions(vectors, rewards, executed, allowed)
        if self._schema.action_form == "vector":
            return actions.reshape(-1, *self._action_shape)
        return self._schema.unflatten_actions(actions)

    @property
    def unfamiliar(self) -> list[list[str]]:
        """For each slot, the fields of its latest observation that were out of distribution."""
        return self._list_ood_fields()


def restore_policy(is_batched: bool, state: dict[str, Any]) -> LoadedPolicy | BatchedPolicy:
    """Rebuilds a pickled policy from its plain `state`."""
    policy: Any = object.__new__(BatchedPolicy if is_batched else LoadedPolicy)
    policy.__setstate__(state)
    return policy


# Pickles name this function, so it has a path that no reorganization of the package changes.
restore_policy.__module__ = "dt_jax"


@overload
def load_policy(
    workdir: str | os.PathLike[str], *, batch: None = None, last: bool = False
) -> LoadedPolicy: ...


@overload
def load_policy(
    workdir: str | os.PathLike[str], *, batch: int, last: bool = False
) -> BatchedPolicy: ...


def load_policy(
    workdir: str | os.PathLike[str], *, batch: int | None = None, last: bool = False
) -> LoadedPolicy | BatchedPolicy:
    """Loads a run's policy.

    Args:
        workdir: The run directory.
        batch: The number of environments, or None for a single one.
        last: Whether to load the last checkpoint even if fine-tuning lowered the return. Otherwise
            the pretrained checkpoint is loaded in that case.

    Returns:
        A `LoadedPolicy`, or a `BatchedPolicy` if `batch` is set.

    Raises:
        UserError: If `workdir` holds no readable checkpoint, or `batch` is not a positive integer.
    """
    if batch is not None and (not isinstance(batch, numbers.Integral) or batch < 1):
        raise UserError(f"batch must be an integer, 1 or more, not {batch!r}.")
    run = open_deployed_run(workdir, last=last)
    return LoadedPolicy(run) if batch is None else BatchedPolicy(run, int(batch))
