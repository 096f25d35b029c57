"""Decision Transformer on Seaquest, from pixels."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "paper": {
        "eval.target_return": 1450.0,  # in clipped rewards
    },
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("dt_breakout.py", options, task="seaquest", values=VALUES)
