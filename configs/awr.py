"""AWR on your own data: add --config.data.source=FILE, and any --config.env.id=ID."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # The defaults of D4RL's own evaluation, for a task that has no config of its own. We could not
    # check whether any has. On Gym, AWR's authors use a deviation of 0.4 and a `value_every` of 5.
    "paper": {
        "optimizer.kind": "sgd",
        "optimizer.batch_size": 16,
        "optimizer.learning_rate": 5e-5,
        "optimizer.weight_decay": 0.0,
        "optimizer.clip_norm": 0.0,
        "optimizer.warmup_updates": 0,
        "awr.window": 64,
        "awr.action_std": 0.2,
        "awr.value_learning_rate": 0.01,
        "awr.value_every": 2,
        "offline.updates": 1_000_000,
        "eval.every_updates": 50_000,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 32,
        "optimizer.learning_rate": 3e-3,
        "optimizer.weight_decay": 0.03,
        "optimizer.warmup_updates": 100,
        "optimizer.decay_updates": None,  # as long as the budget
        "optimizer.decay_floor": 0.02,
        "awr.window": 16,
        "awr.action_std": 0.4,
        "awr.value_learning_rate": 3e-3,
        "awr.value_every": 1,
        "offline.updates": None,  # follows the size of the data
        "offline.reference_updates": 10_000,
        "eval.episodes": 40,
        "eval.every_updates": 0,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {"awr.width": 16, "awr.window": 4, "offline.updates": 20},
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("awr", options, SCALES)
