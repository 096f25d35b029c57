"""ODT on your own data: add --config.data.source=FILE, and --config.env.id=ID if there is one."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # ODT's settings, with the PDT paper's budget of online steps.
    "paper": {
        "model.layers": 4,
        "model.heads": 4,
        "model.width": 512,
        "model.dropout": 0.1,
        "model.context": 20,
        "model.play_context": 5,
        "optimizer.kind": "lamb",
        "optimizer.batch_size": 256,
        "optimizer.learning_rate": 1e-4,
        "optimizer.weight_decay": 5e-4,
        "optimizer.clip_norm": 0.25,
        "optimizer.warmup_updates": 10_000,
        "odt.updates_per_episode": 300,
        "odt.temperature_learning_rate": 1e-4,
        "offline.updates": 5000,
        "online.env_steps": 200_000,
        "eval.episodes": 10,
    },
    # Changes to `paper` for a CPU: the same algorithm in a narrower model.
    "small": {
        "model.layers": 2,
        "model.heads": 1,
        "model.width": 64,
        "model.dropout": 0.0,
        "optimizer.batch_size": 32,
        "optimizer.learning_rate": 2e-3,
        "optimizer.warmup_updates": 300,
        "optimizer.decay_updates": 14_000,
        "optimizer.decay_floor": 0.05,  # which leaves the paper's rate, 1e-4
        "odt.updates_per_episode": 30,
        "odt.temperature_learning_rate": 1e-3,
        "offline.updates": 5000,
        "online.episodes": 1500,  # or short episodes would earn updates for hours
        "online.parallel_episodes": 4,
        "eval.episodes": 20,
        "eval.every_updates": 0,
        "eval.every_env_steps": 25_000,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {
        "model.layers": 1,
        "model.width": 16,
        "model.dropout": 0.1,
        "model.context": 4,
        "model.play_context": 3,
        "odt.updates_per_episode": 5,
        "offline.updates": 20,
        "online.env_steps": 300,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("odt", options, SCALES)
