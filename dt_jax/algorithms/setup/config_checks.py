"""Parses a user's config into validated settings."""

from collections.abc import Mapping
from typing import Any

from dt_jax.algorithms import registry
from dt_jax.common.errors import UserError
from dt_jax.config.overrides import (
    flatten_config,
    override_settings,
    to_flat_dict,
    to_tree,
    unset_derived_values,
)
from dt_jax.config.settings import EnvConfig, Settings
from dt_jax.envs.env_spec import LEARNED_ENV_ID


def read_config(config: Any, changes: Mapping[str, Any] | None = None) -> Settings:
    """Checks a ConfigDict, or nested dicts such as a run's `config.json`, and applies `changes`.

    A key that is left out keeps its default.
    """
    if isinstance(config, Settings):  # a `Model`'s
        config = to_tree(config)
    values = dict(flatten_config(config.to_dict() if hasattr(config, "to_dict") else config))
    values = unset_derived_values(values)
    settings = override_settings(
        _get_default_settings(values.pop("method", registry.DEFAULT)), values
    )
    changes = dict(changes or {})
    if "method" in changes:  # the keys that both methods have keep their values
        defaults = _get_default_settings(changes.pop("method"))
        shared = to_flat_dict(defaults).keys() - {"method"}
        settings = override_settings(
            defaults, {k: v for k, v in to_flat_dict(settings).items() if k in shared}
        )
    return override_settings(settings, changes)


def _get_default_settings(name: Any) -> Settings:
    return registry.get_method(str(name).strip().lower()).defaults()


def check_settings(settings: Settings) -> None:
    """Raises `UserError` for settings that are each valid but incompatible."""
    method, model = registry.get_method(settings.method), settings.transformer
    title, online = method.title, settings.online.env_steps > 0
    random, expert = settings.eval.random_return, settings.eval.expert_return
    conflicts = {
        f"eval.random_return={random} and eval.expert_return={expert} must both be set, and the "
        "second must be greater.": (
            (random, expert) != (None, None)
            and (random is None or expert is None or random >= expert)
        ),
        f"{title} has no online phase, so online.env_steps must be 0.": (
            method.online == "none" and online
        ),
        f"{title} has no offline phase, so offline.updates must be 0.": (
            method.offline == "none" and settings.offline.updates != 0
        ),
        f"{title} learns only online, so online.env_steps cannot be 0.": (
            method.online == "required" and not online
        ),
        f"{title} needs a simulator. Set env.id.": (
            (method.needs_simulator or method.online == "required") and not settings.env.id
        ),
        f"{title} does not fine-tune from logs, so env.id cannot be learnt.": (
            settings.env.id == LEARNED_ENV_ID
            and (method.online == "none" or method.offline == "none")
        ),
        "env.id=learnt takes no other env keys.": (
            settings.env.id == LEARNED_ENV_ID and settings.env != EnvConfig(LEARNED_ENV_ID)
        ),
        f"{title} stacks no frames, so data.frame_stack must be 1.": (
            not method.takes_images and settings.data.frame_stack > 1
        ),
        f"{title} takes no target, so eval.target_return must be None.": (
            not method.takes_target and settings.eval.target_return is not None
        ),
        f"{title} takes no goal, so data.achieved_goal must be empty.": (
            settings.data.achieved_goal and not (method.takes_goal or method.offline == "rewarded")
        ),
        (
            f"data.desired_goal={settings.data.desired_goal!r} needs data.achieved_goal, the "
            "fields that hold the agent's position."
        ): (settings.data.desired_goal and not settings.data.achieved_goal),
        (
            "data.desired_goal is required when "
            f"data.achieved_goal={settings.data.achieved_goal!r} and env.id={settings.env.id!r} "
            "are set."
        ): (settings.data.achieved_goal and settings.env.id and not settings.data.desired_goal),
        f"env.kwargs={settings.env.kwargs} needs an env.id to be passed to.": (
            settings.env.kwargs and not settings.env.id
        ),
    }
    for message, is_violated in conflicts.items():
        if is_violated:
            raise UserError(message)
    if model and model.width % model.heads:
        raise UserError(
            f"model.width ({model.width}) must be a multiple of model.heads ({model.heads})."
        )
    method.check(settings)


def check_all_used(settings: Settings) -> None:
    """Raises `UserError` for a key of a new run that is changed but can have no effect."""
    method, data = registry.get_method(settings.method), settings.data
    values, defaults = to_flat_dict(settings), to_flat_dict(method.defaults())
    unused = {
        "there is no data.achieved_goal": ["data.goal_radius"] * (not data.achieved_goal),
        "there is no env.id": ["env.max_steps", "env.backend"] * (not settings.env.id),
        f"{method.title} reads no data": [
            key
            for key in values
            if key.startswith(("data.columns.", "data.episode_", "data.split_", "data.top_"))
            or key == "data.reward"
            if method.offline == "none"
        ],
        f"{method.title} takes no discrete actions": (
            ["data.actions"] * (data.actions == "discrete" and not method.takes_discrete)
        ),
    }
    for reason, keys in unused.items():
        for key in keys:
            if values[key] != defaults[key]:
                raise UserError(f"{key}={values[key]} would have no effect, since {reason}.")
