"""Evaluate a run's last checkpoint, or that of each seed in a directory.

--config.KEY=VALUE changes the environment or the inference. KEY is one of: {keys}.
"""

import contextlib
import dataclasses
import json
import sys

from dt_jax.checkpoints.run_directory import list_seed_directories
from dt_jax.cli.parser import CommandParser, split_config_flags
from dt_jax.common.formatting import format_number
from dt_jax.config.settings import LIMIT_KEYS, EnvConfig
from dt_jax.inference import saved_run
from dt_jax.runtime import console
from dt_jax.runtime.atomic_write import check_output_file, write_atomically
from dt_jax.tools import saved_evaluation
from dt_jax.tools.report import video
from dt_jax.training import evaluation, reference_scores

_INFERENCE_KEYS = (
    *(f"env.{key}" for key in vars(EnvConfig())),
    *LIMIT_KEYS,
    "eval.episodes",
    "eval.target_return",
    "eval.random_return",
    "eval.expert_return",
    "model.play_context",
    "dt.sample_actions",
    "pdt.candidates",
    "pdt.percentile",
    "flow.candidates",
)


def run_command(arguments: list[str]) -> None:
    parser = CommandParser("eval", (__doc__ or "").format(keys=", ".join(_INFERENCE_KEYS)))
    add = parser.add_argument
    add("--workdir", required=True, metavar="DIR", help="the run directory")
    add("--episodes", type=int, metavar="N", help="default: the run's eval.episodes")
    add("--seed", type=int, metavar="N", help="of the episodes; default: the run's")
    add("--target_return", default="", metavar="R[,R...]", help="each one is scored")
    add("--env", metavar="ID", help="a Gymnasium id; default: the run's env.id")
    add("--backend", metavar="B", help="auto, mujoco, mjx, jax or gymnasium")
    add("--video", metavar="FILE", help="record the first episode, as .mp4 or .gif")
    add("--plot", metavar="FILE", help="of several targets; default: DIR/targets.png")
    add("--json", action="store_true", help="print a list of evaluations, and nothing else")
    changes, others = split_config_flags(arguments)
    args = parser.parse_args(others)
    for key in changes.keys() - set(_INFERENCE_KEYS):
        parser.error(
            f"{key} is not one of the keys that eval can change: {', '.join(_INFERENCE_KEYS)}"
        )
    seed_directories = list(list_seed_directories(args.workdir).values())
    if seed_directories and (args.plot or args.video):
        parser.error(f"--plot and --video need one run, such as --workdir={seed_directories[0]}")
    if args.episodes is not None and args.episodes < 1:
        parser.error("--episodes must be 1 or more")
    targets = args.target_return.replace(",", " ").split()
    if args.plot and len(targets) < 2:
        parser.error("--plot needs two or more values of --target_return")
    plot = args.plot and check_output_file(args.plot, ".png", ".svg", ".pdf")
    if len(targets) > 1 and not (plot or seed_directories) and "://" not in args.workdir:
        plot = check_output_file(f"{args.workdir}/targets.png", ".png")
    if video_path := args.video and check_output_file(args.video, ".mp4", ".gif"):
        video.choose_renderer()

    overrides = {"eval.episodes": args.episodes, "env.backend": args.backend, "env.id": args.env}
    changes |= {
        key: value for key, value in (overrides | {"seed": args.seed}).items() if value is not None
    }
    evaluations: list[evaluation.Evaluation] = []
    lines = []
    for directory in seed_directories or [args.workdir]:
        with contextlib.redirect_stdout(sys.stderr):  # environments may print
            run = saved_run.open_run(directory)
            settings = saved_evaluation.get_evaluation_settings(run, changes)
            results = saved_evaluation.evaluate_run(run, changes, targets)
        prefix = f"{directory}: " if seed_directories else ""
        lines += [
            f"{prefix}{e['env']}, {e['step']:,} updates: {evaluation.describe_evaluation(e)}"
            for e in results
        ]
        evaluations += [e | {"workdir": directory} if seed_directories else e for e in results]
    lines.append(reference_scores.describe_score(settings, run.checkpoint.record["data"]))
    console.log_info(json.dumps(evaluations, indent=2) if args.json else "\n".join(lines))

    if plot:
        from dt_jax.tools.report import plots  # Matplotlib is slow to import

        with write_atomically(plot) as temporary_path:
            plots.plot_target_against_return(evaluations, temporary_path)
        console.log_warning(f"Wrote {plot}.")
    if video_path:
        with write_atomically(video_path) as temporary_path, contextlib.redirect_stdout(sys.stderr):
            episode_return = video.record_video(
                run.with_settings(dataclasses.replace(settings, env=run.settings.env)),
                settings.env,
                evaluations[0]["target_return"],
                temporary_path,
            )
        console.log_warning(
            f"Wrote {video_path}: one episode, with return {format_number(episode_return, 5)}."
        )
