"""Implicit Q-Learning on the gamble, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"iql.inverse_temperature": 3.0},
    "small": {"offline.updates": 1000},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("iql.py", options, task="gamble", values=VALUES)
