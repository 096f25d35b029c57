"""Make a run directory of a Hugging Face Decision Transformer, to evaluate or to fine-tune.

A checkpoint does not say how its inputs were scaled, so take these flags from its model card. A
model that `dt-jax export` wrote needs none of them.
"""

from dt_jax.cli.parser import CommandParser
from dt_jax.runtime import console
from dt_jax.tools.huggingface.import_model import import_run


def run_command(arguments: list[str]) -> None:
    parser = CommandParser("import", __doc__)
    add = parser.add_argument
    add("model", help="a directory with config.json and model.safetensors, or a name on the hub")
    add("--workdir", required=True, metavar="DIR", help="the new run directory")
    add("--state_mean", metavar="X,X,...", help="numbers, or a .npy file")
    add("--state_std", metavar="X,X,...", help="numbers, or a .npy file")
    add("--target_return", metavar="R", help="the return to ask for, in the reward's own units")
    add("--reward_scale", metavar="S", help="the divisor of returns; default: 1000")
    add("--context", metavar="K", help="steps of context; default: 20")
    add("--env", default="", metavar="ID", help="the Gymnasium id to evaluate in")
    args = parser.parse_args(arguments)

    changes = {
        "eval.target_return": args.target_return,
        "data.reward_scale": args.reward_scale,
        "model.context": args.context,
        "model.play_context": args.context,
        "env.id": args.env,
    }
    moments = {"state_mean": args.state_mean, "state_std": args.state_std}
    changes = {key: value for key, value in changes.items() if value is not None}
    settings = import_run(args.model, args.workdir, moments, changes)
    console.log_info(
        f"Imported {args.model} to {args.workdir}, with reward scale "
        f"{settings['data.reward_scale']:g} and {settings['model.play_context']} steps of context."
    )
