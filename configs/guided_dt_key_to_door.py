"""Guided DT on Key-to-Door."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "small": {
        "guidance.lookahead": 20,  # the critics cannot see whether the key is held
        "optimizer.batch_size": 64,
        "offline.updates": 5000,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("guided_dt.py", options, task="key_to_door", values=VALUES)
