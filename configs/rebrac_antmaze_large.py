"""ReBRAC in AntMaze's large maze."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"data.reward_scale": 0.01},
    # CORL's settings.
    "paper": {
        "optimizer.batch_size": 256,
        "optimizer.learning_rate": 5e-5,
        "rebrac.actor_learning_rate": 3e-4,
        "rebrac.discount": 0.999,
        "rebrac.actor_penalty": 2e-3,
        "rebrac.critic_penalty": 1e-3,
    },
    "paper,diverse": {"rebrac.critic_penalty": 2e-3},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("rebrac.py", options, task="antmaze_large", values=VALUES)
