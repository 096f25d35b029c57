"""Guided PDT on HalfCheetah."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    # The PDT paper's Table 4.
    "paper": {"data.reward_scale": 1000.0, "pdt.beta_pretrain": 1.0, "offline.updates": 50_000},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("guided_pdt.py", options, task="halfcheetah", values=VALUES)
