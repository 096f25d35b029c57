"""Guided PDT on Reacher."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "small": {
        "guidance.steps_between_trials": 4000,
        "offline.updates": 1000,
        "online.env_steps": 40_000,
        "online.parallel_episodes": 32,  # since they are short
    },
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("guided_pdt.py", options, task="reacher", values=VALUES)
