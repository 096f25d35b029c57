"""An environment's description, and the choice of a backend for it."""

import contextlib
import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, cast

import gymnasium
import numpy as np

from dt_jax.common.env_protocols import HostEnv, PureEnv
from dt_jax.common.errors import UserError
from dt_jax.common.flatten import Fields, iterate_leaves
from dt_jax.common.images import ATARI_SHAPE, SCREEN_SHAPE, get_image_shape, is_large_grid
from dt_jax.common.schema import Schema
from dt_jax.common.spaces import ActionSpace, ObservationSpace
from dt_jax.config.settings import Backend, EnvConfig
from dt_jax.envs.backends import gymnasium_backend
from dt_jax.envs.backends.gymnasium_backend import MakeEnv
from dt_jax.envs.gymnasium_spaces import (
    flatten_action_space,
    get_observation_bounds,
    has_fixed_size,
    list_discrete_fields,
    serialize_kwargs,
)
from dt_jax.envs.jax_env import JaxEnvironment, JaxGymnasiumEnv, PureEnvAdapter
from dt_jax.envs.mujoco.locomotion import HORIZON
from dt_jax.envs.mujoco.mjx_environment import MjxEnvironment
from dt_jax.envs.mujoco.tasks import find_mujoco_task
from dt_jax.envs.toy import TOYS, find_toy_task

# The prefix of `env.id` for an environment that a Python function creates.
PYTHON_ENV_PREFIX = "env="
LEARNED_ENV_ID = "learnt"  # the id of the dynamics model that a run learns from its own data
# On an accelerator, MJX overtakes C MuJoCo at about this many environments for each host core.
_MJX_ENVIRONMENTS_PER_CORE = 256


@dataclass(frozen=True)
class EnvSpec:
    env_id: str
    backend: Backend
    observation_space: ObservationSpace
    action_space: ActionSpace  # its bounds and integer columns; a run chooses the heads
    horizon: int
    make: Callable[..., Any]  # returns a new copy of the environment
    fields: Fields = ()
    action_shape: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()  # the order in which a policy reads an observation, if another
    schema: Schema = Schema()  # a Text space has no categories until some data gives them
    learned_env: PureEnv | None = None  # replaces `make` for a learned dynamics model
    jax_env: JaxEnvironment | None = None  # the user's, which `make` wraps
    has_time_limit: bool = True  # False if `horizon` is a default, which the data may raise
    kwargs: str | None = None  # the JSON of its constructor's arguments, if it has a spec
    observation_bounds: np.ndarray | None = field(default=None, compare=False)  # [2, O]
    discrete_fields: tuple[tuple[str, int, int], ...] = ()  # name, first value and value count

    @property
    def sizes(self) -> tuple[int, int]:
        """O and A."""
        return self.observation_space.size, self.action_space.size

    def with_frame_shape(self, shape: tuple[int, ...]) -> "EnvSpec":
        """Resizes full Atari screens, if the data or the policy has the papers' 84 by 84 frames."""
        if shape != ATARI_SHAPE or self.observation_space.image_shape[:2] != SCREEN_SHAPE:
            return self
        make = functools.partial(gymnasium_backend.with_resized_screens, self.make)
        return replace(self, make=make, observation_space=ObservationSpace(math.prod(shape), shape))

    def with_min_horizon(self, longest_episode: int) -> "EnvSpec":
        """Raises a default `horizon` to the length of the longest logged episode."""
        return (
            self
            if self.has_time_limit
            else replace(self, horizon=max(self.horizon, longest_episode))
        )

    def select_backend(self, env_count: int, *, accelerator: bool, cores: int) -> Backend:
        if self.backend != "auto":
            return self.backend
        if find_mujoco_task(self.env_id) is None:
            return "jax" if find_toy_task(self.env_id) else "gymnasium"
        is_large_batch = env_count >= _MJX_ENVIRONMENTS_PER_CORE * cores
        return "mjx" if accelerator and is_large_batch else "mujoco"

    def create_host_env(
        self, backend: Backend, env_count: int, threads: int, mask_size: int = 0
    ) -> HostEnv:
        robot = find_mujoco_task(self.env_id)
        if backend == "gymnasium" or robot is None:
            layout = self.columns, self.schema
            return gymnasium_backend.GymnasiumBatch(self.make, env_count, *layout, mask_size)
        from dt_jax.envs.backends.mujoco_backend import MujocoBatch

        return MujocoBatch(robot, env_count, threads)

    def create_pure_env(self) -> PureEnv:
        if self.jax_env is not None:
            return PureEnvAdapter(self.jax_env, self.columns)
        if pure := self.learned_env or find_toy_task(self.env_id):
            return pure
        from dt_jax.envs.backends.mjx_backend import MjxEnv

        robot = find_mujoco_task(self.env_id)
        assert robot is not None
        return MjxEnv(robot)


def resolve_env_argument(env: MakeEnv | JaxEnvironment) -> tuple[dict[str, str], MakeEnv | None]:
    """Returns the config keys that name the argument `env`, and any function that creates it."""
    if isinstance(env, MjxEnvironment):
        return {"env.id": env.env_id, "env.kwargs": "", "env.backend": "mjx"}, None
    if isinstance(env, type | gymnasium.Env) or not isinstance(env, JaxEnvironment):
        make = cast(MakeEnv, env)
        return {"env.id": _get_python_env_id(make), "env.kwargs": ""}, make
    observations, actions = env.observation_space, env.action_space
    if not (isinstance(observations, gymnasium.Space) and isinstance(actions, gymnasium.Space)):
        raise UserError(
            f"The spaces of env must be Gymnasium's, not {observations!r} and {actions!r}."
        )
    if actions.shape is None:
        raise UserError(f"The action_space of a JAX environment must be one array, not {actions}.")
    keys = {
        "env.id": PYTHON_ENV_PREFIX + type(env).__name__,
        "env.kwargs": "",
        "env.backend": "auto",
    }
    return keys, lambda: gymnasium.wrappers.TimeLimit(JaxGymnasiumEnv(env), int(env.max_steps))


def _get_python_env_id(make: MakeEnv) -> str:
    """Validates the user's environment function `make`, and returns its `env.id`."""
    if not callable(make):
        raise UserError(
            f"env must be a function that returns a new environment, not a {type(make).__name__}. "
            "A JAX environment needs reset, step, observation_space, action_space and max_steps."
        )
    if not isinstance(first := make(), gymnasium.Env):
        raise UserError(f"env must return one gymnasium.Env, not a {type(first).__name__}.")
    first.close()  # since a simulator may allow only one open instance
    with contextlib.closing(make()) as second:
        if first.unwrapped is second.unwrapped:
            raise UserError(
                "env must return a new environment at each call, since several run in parallel."
            )
    return PYTHON_ENV_PREFIX + (first.spec.id if first.spec else type(first.unwrapped).__name__)


def inspect_env(
    env_id: str,
    backend: Backend = "auto",
    max_steps: int | None = None,
    kwargs: str = "",
    make: MakeEnv | None = None,
) -> EnvSpec:
    """Creates the environment once, to read its spaces and reject those that are unsupported."""
    if env_id == LEARNED_ENV_ID:
        raise UserError(
            "env.id=learnt exists only while a run trains. To evaluate its policy, use dt-jax "
            "estimate, or pass a real environment to eval with --env=ID."
        )
    if make is None and env_id.startswith(PYTHON_ENV_PREFIX):
        raise UserError(
            f"The run's environment ({env_id}) was created by a Python function. Pass that "
            "function to train as env=, or pass a registered environment to eval with --env=ID."
        )
    if (kwargs or make) and backend not in ("auto", "gymnasium"):
        raise UserError(f"env.kwargs and env= require env.backend=gymnasium, not {backend}.")
    if kwargs or make:
        backend = "gymnasium"
    if make is None:
        options = json.loads(kwargs or "{}") | (
            {"max_episode_steps": max_steps} if max_steps else {}
        )
        make = functools.partial(gymnasium_backend.create_env, env_id, **options)
    if backend in ("mujoco", "mjx") and find_mujoco_task(env_id) is None:
        raise UserError(
            f"env.backend={backend} supports only the dt_jax/... MuJoCo tasks. Use gymnasium for "
            f"{env_id!r}."
        )
    if backend == "jax" and find_toy_task(env_id) is None:
        known = ", ".join(toy.env_id for toy in TOYS.values())
        raise UserError(f"env.backend=jax supports only {known}. Use auto for {env_id!r}.")
    with contextlib.closing(make()) as env:
        observations, actions = env.observation_space, env.action_space
        time_limit, recorded_kwargs = max_steps or _get_time_limit(env), serialize_kwargs(env.spec)
        jax_env = env.unwrapped.jax_env if isinstance(env.unwrapped, JaxGymnasiumEnv) else None
    sampled = dict(iterate_leaves(observations.sample()))
    texts = [name for name, leaf in sampled.items() if name and isinstance(leaf, str)]
    arrays = {name: np.asarray([] if name in texts else leaf) for name, leaf in sampled.items()}
    leaf_arrays = list(arrays.values())
    shape: tuple[int, ...] = ()
    images = tuple(
        (name, leaf_shape) for name, leaf in arrays.items() if (leaf_shape := get_image_shape(leaf))
    )
    if len(leaf_arrays) == len(images) == 1:  # which may be a dict's only entry
        shape, images, arrays = images[0][1], (), {}
    if not has_fixed_size(observations) or any(
        leaf.dtype.kind not in "fiub" or (is_large_grid(leaf.shape) and not get_image_shape(leaf))
        for leaf in leaf_arrays
    ):
        raise UserError(
            f"{env_id} has the observation space {observations}, which is neither vectors nor "
            "uint8 images."
        )
    action_space, action_fields = flatten_action_space(env_id, actions)
    return EnvSpec(
        env_id,
        backend if jax_env is None else "jax",
        ObservationSpace(sum(leaf.size for leaf in leaf_arrays), shape),
        action_space,
        time_limit or HORIZON,
        make,
        tuple((name, leaf.size) for name, leaf in arrays.items() if name),
        (action_space.size,) if action_fields else actions.shape,
        schema=Schema(
            tuple((name, ()) for name in texts),
            action_fields,
            "space" if action_fields else "vector",
            images,
        ),
        jax_env=jax_env,
        has_time_limit=time_limit is not None,
        kwargs=recorded_kwargs,
        observation_bounds=get_observation_bounds(observations),
        discrete_fields=list_discrete_fields(observations),
    )


def create_env_spec(config: EnvConfig, make: MakeEnv | None = None) -> EnvSpec:
    """Returns the spec of the environment that the `env` config keys, or `make`, define."""
    return inspect_env(config.id, config.backend, config.max_steps, config.kwargs, make)


def _get_time_limit(env: gymnasium.Env) -> int | None:
    """A manually wrapped environment has a `TimeLimit` but no spec. MiniGrid has `max_steps`."""
    names = "_max_episode_steps", "max_steps"
    wrapped, internal = (env.has_wrapper_attr(n) and env.get_wrapper_attr(n) for n in names)
    limits = wrapped, env.spec and env.spec.max_episode_steps, internal
    return next((int(limit) for limit in limits if limit and isinstance(limit, Integral)), None)
