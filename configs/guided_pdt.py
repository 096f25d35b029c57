"""Guided PDT on your own data: add --config.data.source=FILE, and any --config.env.id=ID."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # The PDT paper's Table 3 for pretraining, and larger critics. It has not been run.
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
        "optimizer.weight_decay": 1e-3,
        "optimizer.clip_norm": 0.25,
        "optimizer.warmup_updates": 10_000,
        "pdt.beta_pretrain": 1.0,
        "pdt.temperature_learning_rate": 1e-4,
        "pdt.entropy_slack": 0.0,
        "guidance.ramp_updates": 5000,
        "guidance.critic_layers": 3,
        "guidance.critic_width": 256,
        "guidance.critic_learning_rate": 3e-4,
        "guidance.target_rate": 5e-3,
        "guidance.online_learning_rate": 1e-4,
        "guidance.updates_per_step": 1.0,
        "offline.updates": 50_000,
        "online.env_steps": 200_000,
        "online.episodes": None,
        "online.warmup_steps": 15_000,
        "online.buffer_episodes": 20_000,
        "eval.episodes": 10,
    },
    # Changes to `paper` for a CPU.
    "small": {
        "model.layers": 2,
        "model.heads": 1,
        "model.width": 64,
        "model.dropout": 0.04,
        # With a few dozen episodes, a long future under a small beta would memorise the actions.
        "model.context": 2,
        "model.play_context": 1,
        "optimizer.kind": "adamw",
        "optimizer.batch_size": 128,
        "optimizer.learning_rate": 5e-3,
        "optimizer.weight_decay": 0.2,
        "optimizer.warmup_updates": 200,
        "optimizer.decay_updates": None,  # as long as the budget
        "optimizer.decay_floor": 0.03,
        "pdt.beta_pretrain": 0.5,
        "pdt.temperature_learning_rate": 0.01,
        # Many logged actions lie on a bound, and the usual floor would pull them inwards.
        "pdt.entropy_slack": 20.0,
        "guidance.ramp_updates": 3000,
        "guidance.critic_layers": 2,
        "guidance.critic_width": 128,
        "guidance.critic_learning_rate": 1e-3,
        "guidance.target_rate": 0.02,
        "guidance.online_learning_rate": 5e-4,
        "guidance.updates_per_step": 0.25,
        "offline.updates": 3000,
        "online.env_steps": 100_000,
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
        "model.layers": 1,
        "model.width": 16,
        "model.dropout": 0.1,
        "model.context": 4,
        "model.play_context": 3,
        "guidance.ramp_updates": 10,
        "guidance.critic_width": 16,
        "guidance.critic_warmup_updates": 6,
        "guidance.updates_per_step": 0.5,
        "guidance.trial_steps": 40,
        "guidance.steps_between_trials": 50,
        "offline.updates": 20,
        "online.env_steps": 300,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("guided_pdt", options, SCALES)
