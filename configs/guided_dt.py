"""Guided DT on your own data: add --config.data.source=FILE, and any --config.env.id=ID."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # A larger version of `small`, which has not been run.
    "paper": {
        "data.memory": None,  # as much as the logs show that the process needs
        "model.layers": 4,
        "model.heads": 4,
        "model.width": 256,
        "model.dropout": 0.0,
        "model.context": 5,
        "model.play_context": 5,
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 256,
        "optimizer.learning_rate": 3e-4,
        "optimizer.weight_decay": 1e-4,
        "optimizer.clip_norm": 1.0,
        "optimizer.warmup_updates": 10_000,
        "optimizer.decay_updates": None,
        "guidance.ramp_updates": 5000,
        "guidance.critic_layers": 3,
        "guidance.critic_width": 256,
        "guidance.critic_learning_rate": 3e-4,
        "guidance.target_rate": 5e-3,
        "guidance.online_learning_rate": 1e-4,
        "guidance.updates_per_step": 1.0,
        "offline.updates": 500_000,
        "online.warmup_steps": 15_000,
        "online.buffer_episodes": 20_000,
        "eval.every_updates": 50_000,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "model.layers": 2,
        "model.heads": 1,
        "model.width": 64,
        "model.context": 1,
        "model.play_context": 1,
        "optimizer.batch_size": 128,
        "optimizer.learning_rate": 2e-3,
        "optimizer.weight_decay": 0.0,
        "optimizer.warmup_updates": 200,
        "optimizer.decay_floor": 0.03,
        "guidance.ramp_updates": 3000,
        "guidance.critic_layers": 2,
        "guidance.critic_width": 128,
        "guidance.critic_learning_rate": 1e-3,
        "guidance.target_rate": 0.02,
        "guidance.online_learning_rate": 5e-4,
        "guidance.updates_per_step": 0.25,
        "offline.updates": None,  # follows the size of the data
        "offline.reference_updates": 24_000,
        "online.warmup_steps": 8000,
        "online.parallel_episodes": 2,
        "online.buffer_episodes": 10_000,
        "online.buffer_steps": 200_000,
        "eval.episodes": 40,
        "eval.every_updates": 0,
        "eval.every_env_steps": 25_000,
    },
    # Changes to `small`, for a run of a few seconds.
    "smoke": {
        "data.memory": 0,
        "model.layers": 1,
        "model.width": 16,
        "model.dropout": 0.0,
        "model.context": 4,
        "model.play_context": 3,
        "guidance.ramp_updates": 10,
        "guidance.critic_width": 16,
        "guidance.critic_warmup_updates": 6,
        "guidance.updates_per_step": 0.5,
        "guidance.trial_steps": 40,
        "guidance.steps_between_trials": 50,
        "offline.updates": 20,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("guided_dt", options, SCALES)
