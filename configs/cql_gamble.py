"""Conservative Q-Learning on the gamble, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"cql.penalty": 0.1},
    # There are few updates, so the values must spread quickly.
    "small": {"cql.target_rate": 0.02, "optimizer.learning_rate": 3e-3, "offline.updates": 1000},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("cql.py", options, task="gamble", values=VALUES)
