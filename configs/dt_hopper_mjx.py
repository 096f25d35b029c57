"""DT on Hopper, with every rollout in MJX: one vmapped, compiled scan over the episodes."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"env.backend": "mjx"},
    # An accelerator takes little longer for many episodes than for one.
    "paper": {"eval.episodes": 1024},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("dt_hopper.py", options, values=VALUES)
