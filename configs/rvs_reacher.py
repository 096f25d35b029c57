"""RvS on Reacher, offline."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("rvs.py", options, task="reacher")
