"""PDT on your own data: add --config.data.source=FILE, and --config.env.id=ID if there is one."""

from dt_jax.presets import ConfigDict, Values, method_config

SCALES: Values = {
    # The PDT paper's Table 3. Each robot's file has its rows of Table 4.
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
        "pdt.latent_size": 16,
        "pdt.candidates": 256,
        "pdt.beta_pretrain": 1.0,
        "pdt.beta_finetune": 1.0,
        "pdt.predictor_warmup_updates": 1500,
        "pdt.updates_per_episode": 300,
        "pdt.temperature_learning_rate": 1e-4,
        "offline.updates": 50_000,
        "online.env_steps": 200_000,
        "online.episodes": 1500,
        "online.warmup_steps": 10_000,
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
        "pdt.repeat_observation": None,  # if beta is large: a departure (see BUILD_NOTES.md)
        "pdt.predictor_warmup_updates": 500,
        "pdt.updates_per_episode": 30,
        "pdt.temperature_learning_rate": 1e-3,
        "offline.updates": 5000,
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
        "pdt.candidates": 8,
        "pdt.predictor_warmup_updates": 5,
        "pdt.updates_per_episode": 5,
        "offline.updates": 20,
        "online.env_steps": 300,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return method_config("pdt", options, SCALES)
