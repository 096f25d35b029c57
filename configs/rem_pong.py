"""Random Ensemble Mixture on Pong, from pixels."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "paper": {"env.id": "dt_jax/Pong-Sticky-v0"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("rem_breakout.py", options, task="pong", values=VALUES)
