"""Random Ensemble Mixture on the gamble, where the safe action is the better one."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "small": {"offline.updates": 1000},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("rem.py", options, task="gamble", values=VALUES)
