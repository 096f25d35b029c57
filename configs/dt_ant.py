"""Decision Transformer on Ant, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"data.reward_scale": 1000.0},
    # Ant is not in the DT paper, and takes ODT's target.
    "paper": {"eval.target_return": 6000.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("dt.py", options, task="ant", values=VALUES)
