"""BRAC-v on Walker2d, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    # brac.alpha is in the units of the reward.
    "always": {"data.reward_scale": 1.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("brac.py", options, task="walker2d", values=VALUES)
