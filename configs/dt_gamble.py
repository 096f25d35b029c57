"""Decision Transformer on the gamble, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"model.context": 1, "model.play_context": 1, "eval.target_return": 10.0},
    "small": {"offline.updates": 500},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("dt.py", options, task="gamble", values=VALUES)
