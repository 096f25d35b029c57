"""BEAR on your own data: add --config.data.source=FILE, and any --config.env.id=ID."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # The defaults of D4RL's own evaluation.
    "paper": {
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 256,
        "optimizer.learning_rate": 3e-4,
        "optimizer.weight_decay": 0.0,
        "optimizer.clip_norm": 0.0,
        "optimizer.warmup_updates": 0,
        "bear.width": 256,
        "bear.vae_width": 750,
        "bear.target_rate": 5e-3,
        "bear.mmd_limit": 0.05,
        "bear.target_draws": 10,
        "bear.play_draws": 100,
        "bear.actor_learning_rate": 1e-4,
        "bear.multiplier_learning_rate": 1e-3,
        "bear.warmup_updates": 40_000,
        "offline.updates": 1_000_000,
        "eval.every_updates": 50_000,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "optimizer.batch_size": 128,
        "optimizer.learning_rate": 2e-3,
        "optimizer.weight_decay": 0.01,
        "optimizer.warmup_updates": 100,
        "optimizer.decay_updates": None,  # as long as the budget
        "optimizer.decay_floor": 0.02,
        "bear.width": 128,
        "bear.vae_width": 128,
        "bear.target_rate": 0.02,
        "bear.mmd_limit": 0.02,
        "bear.target_draws": 2,
        "bear.play_draws": 10,
        "bear.actor_learning_rate": 2e-3,
        "bear.multiplier_learning_rate": 5e-3,
        "bear.warmup_updates": 3000,
        "offline.updates": 15_000,
        "offline.reference_updates": 20_000,
        "eval.episodes": 40,
        "eval.every_updates": 0,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {
        "bear.width": 16,
        "bear.vae_width": 16,
        "bear.warmup_updates": 10,
        "offline.updates": 20,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("bear", options, SCALES)
