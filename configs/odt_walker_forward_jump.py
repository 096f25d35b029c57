"""ODT pretrained on Walker2d's ordinary data, then fine-tuned for speed and height."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"env.id": "dt_jax/Walker2d-ForwardJump-v0"},
    # What standing tall earns, and the robot's own target for speed.
    "small": {"eval.target_return": 18_000.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("odt_walker.py", options, values=VALUES)
