"""Random Ensemble Mixture on Breakout, from pixels."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {"data.reward_scale": 1.0, "rem.layers": 1},
    # Agarwal et al.'s settings.
    "paper": {
        "env.id": "dt_jax/Breakout-Sticky-v0",
        "optimizer.batch_size": 32,
        "optimizer.learning_rate": 5e-5,
        "optimizer.epsilon": 3.125e-4,
        "rem.width": 512,
        "rem.heads": 200,
        "rem.exploration": 1e-3,
        "eval.episodes": 10,
    },
    "small": {
        "optimizer.batch_size": 32,
        "optimizer.learning_rate": 1e-3,
        "optimizer.warmup_updates": 100,
        "offline.updates": 3000,
    },
    "smoke": {"optimizer.batch_size": 4, "offline.updates": 4},
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("rem.py", options, task="breakout", values=VALUES)
