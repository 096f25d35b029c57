"""SAC from scratch in your own environment: add --config.env.id=ID."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # Haarnoja et al.'s settings, with the PDT paper's budget. That paper names no codebase.
    "paper": {
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 256,
        "optimizer.learning_rate": 3e-4,
        "optimizer.weight_decay": 0.0,
        "optimizer.clip_norm": 0.0,
        "optimizer.warmup_updates": 0,
        "sac.width": 256,
        "offline.updates": 0,
        "online.env_steps": 200_000,
        "online.buffer_episodes": 20_000,
        "eval.episodes": 10,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "optimizer.batch_size": 128,
        "optimizer.learning_rate": 1e-3,
        "sac.width": 128,
        "online.env_steps": 100_000,
        "online.warmup_steps": 5000,
        "eval.episodes": 20,
        "eval.every_env_steps": 20_000,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {"sac.width": 16, "online.env_steps": 300},
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("sac", options, SCALES)
