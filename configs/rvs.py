"""RvS on your own data: add --config.data.source=FILE, and --config.env.id=ID if there is one."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # The usual settings for D4RL's robots.
    "paper": {
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 16_384,
        "optimizer.learning_rate": 1e-3,
        "optimizer.weight_decay": 0.0,
        "optimizer.clip_norm": 0.0,
        "optimizer.warmup_updates": 0,
        "rvs.width": 1024,
        "rvs.dropout": 0.0,
        "offline.updates": 120_000,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "optimizer.batch_size": 128,
        "optimizer.learning_rate": 3e-3,
        "optimizer.weight_decay": 0.1,
        "optimizer.warmup_updates": 100,
        "optimizer.decay_updates": None,  # as long as the budget
        "optimizer.decay_floor": 0.02,
        "rvs.width": 128,
        "rvs.dropout": 0.05,
        "offline.updates": None,  # follows the size of the data
        "offline.reference_updates": 10_000,
        "eval.episodes": 40,
        "eval.every_updates": 0,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {"rvs.width": 16, "offline.updates": 20},
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("rvs", options, SCALES)
