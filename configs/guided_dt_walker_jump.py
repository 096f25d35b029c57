"""Guided DT on Walker2d, paid for height."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"env.id": "dt_jax/Walker2d-Jump-v0"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("guided_dt_walker.py", options, values=VALUES)
