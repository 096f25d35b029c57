"""Rewardless-DT on your own data: add --config.data.source=FILE and --config.env.id=ID."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"method": "rewardless_dt", "odt.first_buffer": "online"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("odt.py", options, values=VALUES)
