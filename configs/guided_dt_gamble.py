"""Guided DT on the gamble."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("guided_dt", "gamble", options)
