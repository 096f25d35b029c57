"""Implicit Q-Learning on Reacher, offline."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("iql", "reacher", options)
