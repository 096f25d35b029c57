"""ACL on Walker2d: a contrastively pretrained state encoder, then SAC."""

from dt_jax.presets import ConfigDict, experiment


def get_config(options: str = "") -> ConfigDict:
    return experiment("acl", "walker2d", options)
