"""QR-DQN on your own data: add --config.data.source=FILE, and any --config.env.id=ID."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # An MLP for vectors. Each game's file has Agarwal et al.'s settings.
    "paper": {
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 256,
        "optimizer.learning_rate": 3e-4,
        "optimizer.weight_decay": 0.0,
        "optimizer.clip_norm": 0.0,
        "optimizer.warmup_updates": 0,
        "qr_dqn.width": 256,
        "qr_dqn.quantiles": 200,
        "qr_dqn.target_rate": 5e-3,
        "qr_dqn.target_period": 2000,
        "offline.updates": 1_000_000,
        "eval.every_updates": 50_000,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "optimizer.batch_size": 128,
        "optimizer.learning_rate": 3e-3,
        "optimizer.weight_decay": 0.1,
        "optimizer.warmup_updates": 100,
        "optimizer.decay_updates": None,  # as long as the budget
        "optimizer.decay_floor": 0.02,
        "qr_dqn.width": 128,
        "qr_dqn.quantiles": 32,
        "qr_dqn.target_rate": 0.02,
        "qr_dqn.target_period": 0,
        "offline.updates": None,  # follows the size of the data
        "offline.reference_updates": 10_000,
        "eval.episodes": 40,
        "eval.every_updates": 0,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {"qr_dqn.width": 16, "qr_dqn.quantiles": 4, "offline.updates": 20},
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("qr_dqn", options, SCALES)
