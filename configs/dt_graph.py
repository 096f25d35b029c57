"""Shortest paths from random walks, by the DT that predicts its own returns."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("path_dt.py", options, task="graph")
