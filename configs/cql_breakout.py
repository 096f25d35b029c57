"""Conservative Q-Learning on Breakout, from pixels."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"data.reward_scale": 1.0, "cql.layers": 1, "cql.penalty": 4.0},
    # Agarwal et al.'s settings.
    "paper": {
        "env.id": "dt_jax/Breakout-Sticky-v0",
        "optimizer.batch_size": 32,
        "optimizer.learning_rate": 5e-5,
        "optimizer.epsilon": 3.125e-4,
        "cql.width": 512,
        "cql.quantiles": 200,
        "cql.exploration": 1e-3,
        "cql.target_rate": 5e-4,
        "eval.episodes": 10,
    },
    "small": {
        "cql.target_rate": 0.02,
        "optimizer.batch_size": 32,
        "optimizer.learning_rate": 1e-3,
        "optimizer.warmup_updates": 100,
        "offline.updates": 3000,
    },
    "smoke": {"cql.target_rate": 0.02, "optimizer.batch_size": 4, "offline.updates": 4},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("cql.py", options, task="breakout", values=VALUES)
