"""Guided DT on the maze."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "small": {"offline.updates": 5000},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("guided_dt.py", options, task="maze", values=VALUES)
