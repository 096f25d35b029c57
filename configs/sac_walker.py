"""SAC on Walker2d, from scratch."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("sac.py", options, task="walker2d")
