"""Conservative Q-Learning on Key-to-Door, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"cql.penalty": 0.1, "data.reward_scale": 0.05},
    # There are few updates, so the values must spread quickly.
    "small": {"cql.target_rate": 0.02, "optimizer.learning_rate": 3e-3, "offline.updates": 10_000},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("cql.py", options, task="key_to_door", values=VALUES)
