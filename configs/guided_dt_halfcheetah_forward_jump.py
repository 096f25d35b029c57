"""Guided DT on HalfCheetah, paid for height and speed."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"env.id": "dt_jax/HalfCheetah-ForwardJump-v0"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("guided_dt_halfcheetah.py", options, values=VALUES)
