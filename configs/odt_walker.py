"""ODT on Walker2d: pretrained with rewards, then fine-tuned online."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {
        "data.reward_scale": 1000.0,
        "eval.target_return": 5000.0,
        "odt.first_buffer": "online",  # as in the PDT paper's comparison
    },
    # ODT's settings for this dataset.
    "paper": {
        "offline.updates": 10_000,
        "optimizer.learning_rate": 1e-3,
        "optimizer.weight_decay": 1e-3,
        "model.play_context": 5,
    },
    # A narrow model often falls at the start of an episode when it learns from `medium`.
    "small,default-data": {"data.source": "builtin:walker2d-paced", "data.builtin_steps": 300_000},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("odt.py", options, task="walker2d", values=VALUES)
