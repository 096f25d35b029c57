"""PDT on HalfCheetah: pretrained without rewards, then fine-tuned online."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    # The PDT paper's Table 4. Other kinds of data take the row of `medium`.
    "always": {"data.reward_scale": 1000.0, "pdt.beta_pretrain": 1.0, "pdt.beta_finetune": 1.0},
    "paper": {"offline.updates": 50_000},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("pdt.py", options, task="halfcheetah", values=VALUES)
