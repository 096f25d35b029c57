"""REM on your own data: add --config.data.source=FILE, and any --config.env.id=ID."""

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
        "rem.width": 256,
        "rem.heads": 200,
        "rem.target_rate": 5e-3,
        "rem.target_period": 2000,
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
        "rem.width": 128,
        "rem.heads": 32,
        "rem.target_rate": 0.02,
        "rem.target_period": 0,
        "offline.updates": None,  # follows the size of the data
        "offline.reference_updates": 10_000,
        "eval.episodes": 40,
        "eval.every_updates": 0,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {"rem.width": 16, "rem.heads": 4, "offline.updates": 20},
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("rem", options, SCALES)
