"""ACL on HalfCheetah: a contrastively pretrained state encoder, then SAC."""

from dt_jax.presets import ConfigDict, start_from


def get_config(options: str = "") -> ConfigDict:
    return start_from("acl.py", options, task="halfcheetah")
