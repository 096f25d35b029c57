"""DT on your own data: add --config.data.source=FILE, and --config.env.id=ID if there is one."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # The DT paper's settings for Gym's robots.
    "paper": {
        "model.layers": 3,
        "model.heads": 1,
        "model.width": 128,
        "model.dropout": 0.1,
        "model.context": 20,
        "model.play_context": 20,
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 64,
        "optimizer.learning_rate": 1e-4,
        "optimizer.weight_decay": 1e-4,
        "optimizer.clip_norm": 0.25,
        "optimizer.warmup_updates": 10_000,
        "dt.timestep_embedding": True,
        "offline.updates": 100_000,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "model.layers": 2,
        "model.width": 64,
        "model.dropout": 0.0,
        # An update is then a quarter of the work.
        "model.context": 5,
        "model.play_context": 5,
        "optimizer.learning_rate": 0.01,
        "optimizer.weight_decay": 0.1,
        "optimizer.warmup_updates": 200,
        "optimizer.decay_updates": None,  # as long as the budget
        # A few dozen episodes cannot teach a table of 1000 rows.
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
        "dt.timestep_embedding": True,
        "offline.updates": 20,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("dt", options, SCALES)
