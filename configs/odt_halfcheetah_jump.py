"""ODT pretrained on HalfCheetah's ordinary data, then fine-tuned for height."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"env.id": "dt_jax/HalfCheetah-Jump-v0"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("odt_halfcheetah.py", options, values=VALUES)
