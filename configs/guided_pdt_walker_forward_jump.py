"""Guided PDT on Walker2d, paid for height and speed."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"env.id": "dt_jax/Walker2d-ForwardJump-v0"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("guided_pdt_walker.py", options, values=VALUES)
