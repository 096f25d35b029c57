"""ACL on your own data: add --config.data.source=FILE and --config.env.id=ID."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # SAC's settings, and the encoder's pretraining.
    "paper": {
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 256,
        "optimizer.learning_rate": 3e-4,
        "optimizer.weight_decay": 0.0,
        "optimizer.clip_norm": 0.0,
        "optimizer.warmup_updates": 0,
        "sac.width": 256,
        "acl.embedding_size": 512,
        "acl.learning_rate": 1e-4,
        "offline.updates": 200_000,
        "online.env_steps": 200_000,
        "online.buffer_episodes": 20_000,
        "eval.episodes": 10,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "optimizer.batch_size": 128,
        "optimizer.learning_rate": 1e-3,
        "sac.width": 128,
        "acl.embedding_size": 64,
        "acl.learning_rate": 1e-3,
        "offline.updates": 2000,
        "online.env_steps": 100_000,
        "online.warmup_steps": 5000,
        "eval.episodes": 20,
        "eval.every_env_steps": 20_000,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {
        "sac.width": 16,
        "acl.embedding_size": 8,
        "offline.updates": 20,
        "online.env_steps": 300,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("acl", options, SCALES)
