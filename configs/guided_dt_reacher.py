"""Guided DT on Reacher."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "small": {"offline.updates": 10_000},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("guided_dt.py", options, task="reacher", values=VALUES)
