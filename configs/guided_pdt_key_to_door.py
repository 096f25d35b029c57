"""Guided PDT on Key-to-Door."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("guided_pdt", "key_to_door", options)
