"""Guided DT on Ant."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("guided_dt.py", options, task="ant")
