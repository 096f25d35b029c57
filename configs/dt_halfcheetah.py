"""Decision Transformer on HalfCheetah, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"data.reward_scale": 1000.0},
    # The DT paper's target.
    "paper": {"eval.target_return": 6000.0},
    # The DT authors' other target, which is the level of the expert data.
    "paper,medium-expert": {"eval.target_return": 12_000.0},
    "paper,expert": {"eval.target_return": 12_000.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("dt.py", options, task="halfcheetah", values=VALUES)
