"""Decision Transformer on Reacher, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"model.context": 5, "model.play_context": 5, "data.reward_scale": 10.0},
    "paper": {"eval.target_return": 50.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("dt.py", options, task="reacher", values=VALUES)
