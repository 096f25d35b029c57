"""ReBRAC on Reacher, offline."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("rebrac.py", options, task="reacher")
