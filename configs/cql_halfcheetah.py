"""Conservative Q-Learning on HalfCheetah, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"data.reward_scale": 1.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("cql.py", options, task="halfcheetah", values=VALUES)
