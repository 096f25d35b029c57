"""BEAR on HalfCheetah, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"data.reward_scale": 1.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("bear.py", options, task="halfcheetah", values=VALUES)
