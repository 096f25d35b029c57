"""Conservative Q-Learning on Qbert, from pixels."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "paper": {"env.id": "dt_jax/Qbert-Sticky-v0"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("cql_breakout.py", options, task="qbert", values=VALUES)
