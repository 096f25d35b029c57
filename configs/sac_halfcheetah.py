"""SAC on HalfCheetah, from scratch."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("sac", "halfcheetah", options)
