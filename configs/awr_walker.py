"""Advantage-Weighted Regression on Walker2d, offline."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("awr.py", options, task="walker2d")
