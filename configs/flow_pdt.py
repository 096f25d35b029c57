"""Flow PDT on your own data, with or without rewards: add --config.data.source=FILE."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # The networks and the rates of FQL and Q-chunking. It has not been run.
    "paper": {
        "model.layers": 2,
        "model.heads": 4,
        "model.width": 256,
        "model.dropout": 0.0,
        "model.context": 2,
        "model.play_context": 2,
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 256,
        "optimizer.learning_rate": 3e-4,
        "optimizer.weight_decay": 0.0,
        "optimizer.clip_norm": 1.0,
        "optimizer.warmup_updates": 200,
        "optimizer.decay_updates": None,  # as long as the budget
        "optimizer.decay_floor": 0.01,
        "flow.chunk": None,  # follows how fast the logged process moves
        "flow.layers": 4,
        "flow.width": 512,
        "flow.steps": 10,
        "flow.candidates": 32,
        "critics.updates": 500_000,
        "critics.goal_updates": 1_000_000,
        "critics.layers": 4,
        "critics.width": 512,
        "critics.learning_rate": 3e-4,
        "critics.discount": 0.995,
        "critics.target_rate": 5e-3,
        "offline.updates": None,  # follows the size of the data
        "offline.reference_updates": 1_000_000,
        "online.buffer_episodes": 20_000,
        "eval.every_updates": 0,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "model.layers": 1,
        "model.heads": 1,
        "model.width": 64,
        "optimizer.learning_rate": 2e-3,
        "flow.layers": 3,
        "flow.width": 256,
        "flow.steps": 5,
        "flow.online_learning_rate": 3e-4,
        "flow.updates_per_step": 0.25,
        "critics.updates": 15_000,
        "critics.goal_updates": 40_000,
        "critics.layers": 2,
        "critics.width": 128,
        "critics.learning_rate": 2e-3,
        "critics.target_rate": 0.02,
        "offline.reference_updates": 40_000,
        "online.parallel_episodes": 2,
        "online.buffer_episodes": 10_000,
        "online.buffer_steps": 200_000,
        "eval.episodes": 40,
        "eval.every_env_steps": 25_000,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {
        "model.width": 16,
        "flow.chunk": 3,
        "flow.played": 2,
        "flow.layers": 2,
        "flow.width": 16,
        "flow.steps": 2,
        "flow.candidates": 4,
        "critics.updates": 20,
        "critics.goal_updates": 20,
        "critics.width": 16,
        "offline.reference_updates": 100,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("flow_pdt", options, SCALES)
