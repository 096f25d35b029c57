"""Guided DT on HalfCheetah, paid for height."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("guided_dt", "halfcheetah_jump", options)
