"""TD3+BC in AntMaze's large maze."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"data.reward_scale": 1.0, "td3_bc.reward_shift": -1.0},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("td3_bc.py", options, task="antmaze_large", values=VALUES)
