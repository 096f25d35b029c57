"""TD3+BC on your own data: add --config.data.source=FILE, and any --config.env.id=ID."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # CORL's settings.
    "paper": {
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 256,
        "optimizer.learning_rate": 3e-4,
        "optimizer.weight_decay": 0.0,
        "optimizer.clip_norm": 0.0,
        "optimizer.warmup_updates": 0,
        "td3_bc.width": 256,
        "td3_bc.target_rate": 5e-3,
        "td3_bc.actor_learning_rate": 3e-4,
        "offline.updates": 1_000_000,
        "eval.every_updates": 50_000,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "optimizer.learning_rate": 2e-3,
        "optimizer.weight_decay": 0.01,
        "optimizer.warmup_updates": 100,
        "optimizer.decay_updates": None,  # as long as the budget
        "optimizer.decay_floor": 0.02,
        "td3_bc.width": 128,
        "td3_bc.target_rate": 0.04,
        "td3_bc.actor_learning_rate": 2e-3,
        "offline.updates": None,  # follows the size of the data
        "offline.reference_updates": 20_000,
        "eval.episodes": 40,
        "eval.every_updates": 0,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {"td3_bc.width": 16, "offline.updates": 20},
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("td3_bc", options, SCALES)
