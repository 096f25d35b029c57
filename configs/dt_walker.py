"""Decision Transformer on Walker2d, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"data.reward_scale": 1000.0},
    # The DT paper's target.
    "paper": {"eval.target_return": 5000.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("dt.py", options, task="walker2d", values=VALUES)
