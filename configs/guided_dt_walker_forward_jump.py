"""Guided DT on Walker2d, paid for height and speed."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("guided_dt", "walker2d_forward_jump", options)
