"""Implicit Q-Learning in AntMaze's medium maze."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {
        "data.reward_scale": 0.01,  # 100 at the goal, which equals the IQL paper's -1 a step
        "iql.expectile": 0.7,
        "iql.inverse_temperature": 0.5,
        "online.buffer_episodes": 20_000,
        "online.buffer_steps": 2_000_000,
    },
    "paper": {"iql.expectile": 0.9, "iql.inverse_temperature": 10.0},
    "small": {"offline.updates": 20_000},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("iql.py", options, task="antmaze_medium", values=VALUES)
