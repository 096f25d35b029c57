"""SAC on Hopper, from scratch."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("sac", "hopper", options)
