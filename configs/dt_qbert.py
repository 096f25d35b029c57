"""Decision Transformer on Qbert, from pixels."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "paper": {
        "eval.target_return": 2500.0,  # in clipped rewards
    },
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("dt_breakout.py", options, task="qbert", values=VALUES)
