"""Rewardless-DT on Walker2d: ODT, pretrained with its returns masked."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"method": "rewardless_dt"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("odt_walker.py", options, values=VALUES)
