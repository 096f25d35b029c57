"""BRAC-v on Reacher, offline."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("brac.py", options, task="reacher")
