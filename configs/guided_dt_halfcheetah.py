"""Guided DT on HalfCheetah."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("guided_dt", "halfcheetah", options)
