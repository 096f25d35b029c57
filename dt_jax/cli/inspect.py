"""Describe a dataset, and warn of what would hurt training.

It is read as training would read it, so --config.data.KEY=VALUE applies here too.
"""

import json
from typing import Any

from dt_jax.cli.parser import CommandParser, split_config_flags
from dt_jax.common.formatting import escape_as_line, format_number
from dt_jax.common.images import describe_image
from dt_jax.config.overrides import override_settings
from dt_jax.config.settings import Settings
from dt_jax.data import action_masks, discrete_actions
from dt_jax.data.episodes import Episodes
from dt_jax.runtime import console
from dt_jax.tools.ingest.load import open_source
from dt_jax.tools.inspection import summarize_dataset

_BAR_WIDTH, _MAX_RANGES = 40, 64


def run_command(arguments: list[str]) -> None:
    parser = CommandParser("inspect", __doc__)
    parser.add_argument(
        "source", help="d4rl:NAME, minari:ID, dqn:GAME, builtin:NAME, a path or a pattern"
    )
    parser.add_argument("--target_return", metavar="R", help="warn if it is far outside the data")
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else")
    changes, others = split_config_flags(arguments)
    args = parser.parse_args(others)
    settings = override_settings(Settings(), {"eval.target_return": args.target_return} | changes)

    episodes = open_source(args.source, settings.data)
    summary = {"source": args.source} | summarize_dataset(episodes, settings)
    console.log_info(
        json.dumps(summary, indent=2)
        if args.json
        else "\n".join(_format_summary(summary, episodes))
    )


def _format_summary(summary: dict[str, Any], episodes: Episodes) -> list[str]:
    returns = ["none"]
    if histogram := summary["return_histogram"]:
        counts, edges = histogram["counts"], histogram["edges"]
        returns = [
            "mean {}, from {} to {}".format(
                *(
                    format_number(summary[f"return_{statistic}"], 6)
                    for statistic in ("mean", "min", "max")
                )
            )
        ]
        bars = ("#" * -(-_BAR_WIDTH * count // max(counts)) for count in counts)
        returns += [
            f"{format_number(low):>10} to {format_number(high):<10} {bar} {count:,}"
            for low, high, bar, count in zip(edges, edges[1:], bars, counts, strict=False)
        ]
    names = episodes.schema.list_observation_labels(episodes.fields, summary["observation_size"])
    names = list(map(escape_as_line, names[:_MAX_RANGES]))
    size = f"size {summary['observation_size']}"
    if episodes.image_shape:
        size, names = describe_image(episodes.image_shape), ["pixels"]
    ranges = [
        f"{format_number(a)} to {format_number(b)}"
        for a, b in zip(summary["observation_min"], summary["observation_max"], strict=True)
    ]
    if not episodes.image_shape:
        moments = zip(
            ranges, summary["observation_mean"], summary["observation_scale"], strict=True
        )
        ranges = [
            f"{text:<24} centred on {format_number(mean, 6)}, scaled by {format_number(by)}"
            for text, mean, by in moments
        ]
    action_space = (
        discrete_actions.infer_action_space
        if episodes.allowed is None
        else action_masks.infer_masked_action_space
    )([episodes])
    rows = {
        "source": [summary["source"], *episodes.notes],
        "episodes": ["{episodes:,}, of which {terminated_episodes:,} terminated".format(**summary)],
        "steps": [f"{summary['steps']:,}"],
        "lengths": ["mean {length_mean:.1f}, from {length_min} to {length_max}".format(**summary)],
        "returns": returns,
        "observations": [
            size,
            *(
                f"{name:<{max(map(len, names))}}  {text}"
                for name, text in zip(names, ranges, strict=False)
            ),
        ],
        "actions": [discrete_actions.describe_action_space(action_space, episodes.schema)],
        "fingerprint": [summary["fingerprint"]],
    }
    return [
        *(f"{'' if i else name:<14}{line}" for name in rows for i, line in enumerate(rows[name])),
        *(f"Warning: {warning}" for warning in summary["warnings"]),
    ]
