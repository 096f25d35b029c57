"""Guided DT on Walker2d."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("guided_dt.py", options, task="walker2d")
