"""Guided PDT on HalfCheetah, paid for height and speed."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("guided_pdt", "halfcheetah_forward_jump", options)
