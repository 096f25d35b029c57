"""TD3+BC on Hopper, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    # With targets that follow this fast, 2.5 lets Q diverge.
    "small": {"td3_bc.alpha": 1.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("td3_bc.py", options, task="hopper", values=VALUES)
