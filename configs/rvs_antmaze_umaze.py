"""RvS-G in AntMaze's U-shaped maze."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    # The ant cannot see its goal, so it is sent to where that lies on average.
    "always": {"data.achieved_goal": "0,1", "data.desired_goal": "0.75,8.75"},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("rvs.py", options, task="antmaze_umaze", values=VALUES)
