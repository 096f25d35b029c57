"""Implicit Q-Learning on HalfCheetah, offline."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("iql.py", options, task="halfcheetah")
