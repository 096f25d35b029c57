"""DT on the maze, whose logs it cannot stitch together."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"eval.target_return": 1.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("dt.py", options, task="maze", values=VALUES)
