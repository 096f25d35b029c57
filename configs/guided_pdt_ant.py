"""Guided PDT on Ant."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    # The PDT paper's Table 4.
    "paper": {"data.reward_scale": 1000.0, "pdt.beta_pretrain": 1e-3, "offline.updates": 20_000},
    "paper,medium-replay": {"pdt.beta_pretrain": 0.01},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("guided_pdt.py", options, task="ant", values=VALUES)
