"""SAC on Ant, from scratch."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("sac.py", options, task="ant")
