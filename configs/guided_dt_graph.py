"""Guided DT on the graph."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("guided_dt", "graph", options)
