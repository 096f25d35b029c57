"""Decision Transformer on Breakout, from pixels."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("dt", "breakout", options)
