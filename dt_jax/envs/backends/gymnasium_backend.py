"""A batch of copies of any Gymnasium environment."""

import contextlib
import importlib
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from dt_jax.common.env_protocols import StepResult
from dt_jax.common.errors import EnvError, UserError
from dt_jax.common.images import ATARI_SHAPE, resize_screen
from dt_jax.common.schema import TEXT, Schema
from dt_jax.envs.gymnasium_spaces import flatten_action_space

MakeEnv = Callable[[], Any]  # returns a new Gymnasium environment


def create_env(env_id: str, **options: Any) -> Any:
    try:
        if env_id.startswith("ALE/"):
            gymnasium.register_envs(importlib.import_module("ale_py"))
        return gymnasium.make(env_id, **{"disable_env_checker": True} | options)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise UserError(f"Failed to create env.id={env_id!r}: {error}") from error


def with_resized_screens(make_env: Callable[..., Any], **options: Any) -> Any:
    space = gymnasium.spaces.Box(0, 255, ATARI_SHAPE, np.uint8)
    return gymnasium.wrappers.TransformObservation(make_env(**options), resize_screen, space)


class GymnasiumBatch:
    def __init__(
        self,
        make_env: MakeEnv,
        env_count: int,
        columns: Sequence[int] = (),
        schema: Schema | None = None,
        mask_size: int = 0,
    ) -> None:
        """`columns` reorders an observation to the order that the policy was trained on.

        With a `mask_size`, each environment's `info["action_mask"]` is stored in `allowed`.
        """
        self.envs = [make_env()]
        with contextlib.suppress(Exception):  # a simulator may allow fewer instances, or only one
            while len(self.envs) < env_count:
                self.envs.append(make_env())
        self.env_count = len(self.envs)
        self.allowed = np.ones((self.env_count, mask_size), bool) if mask_size else None
        self._successes = np.full(self.env_count, np.nan)
        self._action_space, self._schema = self.envs[0].action_space, schema or Schema()
        self._size = len(self._schema.flatten_observation(self.envs[0].observation_space.sample()))
        self._bounds = _get_field_bounds(self._action_space, self._schema)
        self._columns = list(columns) or slice(None)

    def reset(self, env_index: int, seed: int) -> np.ndarray:
        observation, info = _call_env(env_index, "reset", 2, self.envs[env_index].reset, seed=seed)
        self._store_action_mask(env_index, info)
        self._successes[env_index] = np.nan
        return self._flatten_observation(env_index, observation)

    def _store_action_mask(self, env_index: int, info: Any) -> None:
        if self.allowed is None:
            return
        if not (isinstance(info, Mapping) and "action_mask" in info):
            raise EnvError(env_index, "returned no info['action_mask'], which the policy requires")
        if len(action_mask := np.ravel(info["action_mask"])) != (count := self.allowed.shape[1]):
            raise EnvError(
                env_index, f"returned an action_mask of size {len(action_mask)}; expected {count}"
            )
        self.allowed[env_index] = action_mask

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        if self._schema.action_parts:
            steps = map(
                self._step_env,
                env_indices,
                map(self._schema.unflatten_action, actions.clip(*self._bounds)),
            )
        else:
            steps = map(self._step_env, env_indices, convert_actions(actions, self._action_space))
        return StepResult(*map(np.array, zip(*steps, strict=True)))

    def _step_env(
        self, env_index: int, action: np.ndarray
    ) -> tuple[np.ndarray, float, bool, bool, float]:
        observation, reward, terminated, truncated, info = _call_env(
            env_index, "step", 5, self.envs[env_index].step, action
        )
        info = info if isinstance(info, Mapping) else {}
        vector = self._flatten_observation(env_index, observation)
        reward = _to_float(env_index, "reward", reward)
        terminated = bool(_to_float(env_index, "terminated", terminated))
        truncated = bool(_to_float(env_index, "truncated", truncated))
        if not (terminated or truncated):
            self._store_action_mask(env_index, info)
        return vector, reward, terminated, truncated, self._update_success(env_index, info)

    def _update_success(self, env_index: int, info: Mapping[str, Any]) -> float:
        """`is_success` counts at the last step, as in Fetch, and `success` at any, as in
        Meta-World.
        """
        if (flag := info.get("is_success")) is not None:
            self._successes[env_index] = _to_float(env_index, "is_success", flag)
        elif (flag := info.get("success")) is not None:
            value = _to_float(env_index, "success", flag)
            self._successes[env_index] = np.fmax(self._successes[env_index], value)
        return self._successes[env_index]

    def _flatten_observation(self, env_index: int, observation: Any) -> np.ndarray:
        try:
            vector = self._schema.flatten_observation(observation)
        except ValueError:  # it is ragged
            vector = np.array([None])
        if vector.dtype.kind not in "fiub":
            raise EnvError(env_index, f"returned the observation {reprlib.repr(observation)}")
        if len(vector) != self._size:
            raise EnvError(
                env_index, f"returned an observation of size {len(vector)}; expected {self._size}"
            )
        return vector[self._columns]

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _get_field_bounds(space: Any, schema: Schema) -> np.ndarray:
    """Returns the bounds [2, A] in the order of the schema's action fields. Text is unbounded."""
    (flat, fields), bounds = flatten_action_space("", space), {}
    columns = zip(flat.low, flat.high, strict=True)
    for field in fields:
        field_bounds = [next(columns) for _ in range(field.size)]
        bounds[field.name] = [(0, np.inf)] if field.dtype == TEXT else field_bounds
    return np.array([pair for field in schema.action_parts for pair in bounds[field.name]]).T


def _call_env(
    env_index: int, name: str, value_count: int, method: Any, *arguments: Any, **keywords: Any
) -> Any:
    try:
        result = method(*arguments, **keywords)
    except Exception as error:  # a user's code may raise anything
        raise EnvError(env_index, f"raised {type(error).__name__}: {error}") from error
    if not isinstance(result, tuple | list) or len(result) != value_count:
        raise EnvError(
            env_index, f"returned {reprlib.repr(result)} from {name}, not {value_count} values"
        )
    return result


def _to_float(env_index: int, name: str, value: Any) -> float:
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise EnvError(
            env_index, f"returned {reprlib.repr(value)} as {name}, not a number"
        ) from None


def convert_actions(actions: np.ndarray, space: Any) -> np.ndarray:
    """Converts `actions` [N, A] to the shape and dtype of `space`, and clips them to its bounds."""
    if space.dtype.kind != "f":
        actions = np.rint(actions)
    actions = actions.reshape(-1, *space.shape).astype(space.dtype)
    is_box = isinstance(space, gymnasium.spaces.Box)
    return actions.clip(space.low, space.high) if is_box else actions
