"""Path-DT on logs of a task that pays -1 a step: add --config.data.source=FILE."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # The DT paper gives this model no size or budget, so it has DT's.
    "paper": {
        "data.reward_scale": 1.0,
        "model.layers": 3,
        "model.heads": 1,
        "model.width": 128,
        "model.dropout": 0.1,
        "model.context": 10,
        "model.play_context": 10,
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 64,
        "optimizer.learning_rate": 1e-4,
        "optimizer.weight_decay": 1e-4,
        "optimizer.clip_norm": 0.25,
        "optimizer.warmup_updates": 10_000,
        "path_dt.plausibility": 0.0,
        "offline.updates": 100_000,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "model.layers": 2,
        "model.width": 64,
        "model.dropout": 0.0,
        # Later returns follow from the first, so a longer context would waste most of its loss.
        "model.context": 1,
        "model.play_context": 1,
        "optimizer.batch_size": 128,
        "optimizer.learning_rate": 0.01,
        "optimizer.weight_decay": 0.0,
        "optimizer.warmup_updates": 200,
        "optimizer.decay_updates": None,  # as long as the budget
        "path_dt.plausibility": 0.1,
        "offline.updates": 2000,
        "eval.episodes": 40,
        "eval.every_updates": 0,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {
        "model.layers": 1,
        "model.width": 16,
        "model.dropout": 0.1,
        "model.context": 10,
        "model.play_context": 10,
        "offline.updates": 20,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("path_dt", options, SCALES)
