"""Decision Transformer on Key-to-Door, offline."""

from dt_jax.presets import ConfigDict, Values, start_from

VALUES: Values = {
    "always": {
        "model.context": 20,
        "model.play_context": 20,
        "dt.whole_episodes": True,
        "eval.target_return": 1.0,
    },
    # Few episodes are wins, so they are drawn more often, which does not move the optimum of a
    # policy that is conditioned on the return. Training stops before it memorises them.
    "small": {
        "model.width": 32,
        "model.dropout": 0.1,
        "dt.balance_returns": True,
        "optimizer.batch_size": 32,
        "optimizer.learning_rate": 3e-3,
        "optimizer.weight_decay": 2.0,
        "offline.updates": 500,
    },
}


def get_config(options: str = "") -> ConfigDict:
    return start_from("dt.py", options, task="key_to_door", values=VALUES)
