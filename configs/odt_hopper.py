"""ODT on Hopper: pretrained with rewards, then fine-tuned online."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {
        "data.reward_scale": 1000.0,
        "eval.target_return": 3600.0,
        "odt.first_buffer": "online",  # as in the PDT paper's comparison
    },
    # ODT's settings for this dataset.
    "paper": {
        "offline.updates": 5000,
        "optimizer.learning_rate": 1e-4,
        "optimizer.weight_decay": 5e-4,
        "model.play_context": 5,
    },
    "paper,medium-replay": {"optimizer.learning_rate": 2e-3, "optimizer.weight_decay": 1e-4},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("odt.py", options, task="hopper", values=VALUES)
