"""PDT pretrained on HalfCheetah's ordinary data, then fine-tuned for speed and height."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"env.id": "dt_jax/HalfCheetah-ForwardJump-v0"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("pdt_halfcheetah.py", options, values=VALUES)
