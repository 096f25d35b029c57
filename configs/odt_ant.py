"""ODT on Ant: pretrained with rewards, then fine-tuned online."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("odt", "ant", options)
