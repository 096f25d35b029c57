"""Implicit Q-Learning on Hopper, offline."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("iql.py", options, task="hopper")
