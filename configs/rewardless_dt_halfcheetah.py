"""Rewardless-DT on HalfCheetah: ODT, pretrained with its returns masked."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"method": "rewardless_dt"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("odt_halfcheetah.py", options, values=VALUES)
