"""PDT on Ant: pretrained without rewards, then fine-tuned online."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("pdt", "ant", options)
