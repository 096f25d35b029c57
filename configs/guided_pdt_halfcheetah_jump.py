"""Guided PDT on HalfCheetah, paid for height."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("guided_pdt", "halfcheetah_jump", options)
