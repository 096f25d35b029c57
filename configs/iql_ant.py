"""Implicit Q-Learning on Ant, offline."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("iql", "ant", options)
