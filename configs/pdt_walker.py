"""PDT on Walker2d: pretrained without rewards, then fine-tuned online."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    # The PDT paper's Table 4. Other kinds of data take the row of `medium`.
    "always": {"data.reward_scale": 1000.0, "pdt.beta_pretrain": 1e-3, "pdt.beta_finetune": 1.0},
    "paper": {"offline.updates": 20_000},
    "medium-replay": {"pdt.beta_pretrain": 1.0, "pdt.beta_finetune": 1e-4},
    "paper,medium-replay": {"offline.updates": 50_000},
    "small,default-data": {
        # A narrow model often falls at the start of an episode when it learns from `medium`.
        "data.source": "builtin:walker2d-paced",
        "data.builtin_steps": 300_000,
        "optimizer.average_rate": 0.002,  # a departure, which steadies the start of fine-tuning
    },
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("pdt.py", options, task="walker2d", values=VALUES)
