"""BC on your own data: add --config.data.source=FILE, and --config.env.id=ID if there is one."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # The MLP of the DT authors' code, which sees 20 observations side by side.
    "paper": {
        "model.layers": 3,
        "model.width": 256,
        "model.dropout": 0.1,
        "model.context": 20,
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 64,
        "optimizer.learning_rate": 1e-4,
        "optimizer.weight_decay": 1e-4,
        "optimizer.clip_norm": 0.0,
        "optimizer.warmup_updates": 10_000,
        "offline.updates": 25_000,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "model.layers": 2,
        "model.width": 128,
        "model.dropout": 0.05,
        "model.context": 1,
        "optimizer.batch_size": 128,
        "optimizer.learning_rate": 3e-3,
        "optimizer.weight_decay": 0.1,
        "optimizer.warmup_updates": 100,
        "optimizer.decay_updates": None,  # as long as the budget
        "optimizer.decay_floor": 0.02,
        "dt.timestep_embedding": False,
        "offline.updates": None,  # follows the size of the data
        "offline.reference_updates": 10_000,
        "eval.episodes": 40,
        "eval.every_updates": 0,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {
        "model.layers": 1,
        "model.width": 16,
        "model.dropout": 0.1,
        "model.context": 4,
        "model.play_context": 3,
        "offline.updates": 20,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("bc", options, SCALES)
