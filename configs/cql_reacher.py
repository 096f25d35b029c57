"""Conservative Q-Learning on Reacher, offline."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("cql.py", options, task="reacher")
