"""PDT pretrained on Walker2d's ordinary data, then fine-tuned for speed and height."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"env.id": "dt_jax/Walker2d-ForwardJump-v0"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("pdt_walker.py", options, values=VALUES)
