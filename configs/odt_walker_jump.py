"""ODT pretrained on Walker2d's ordinary data, then fine-tuned for height."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"env.id": "dt_jax/Walker2d-Jump-v0"},
    # What standing tall earns.
    "small": {"eval.target_return": 14_000.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("odt_walker.py", options, values=VALUES)
