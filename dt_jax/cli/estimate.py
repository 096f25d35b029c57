"""Off-policy evaluation: estimate from data alone whether each policy beats the behavior policy.

An estimate is of the undiscounted return of an episode that starts where the logged ones did. For
segments of a stream, it is of the return of an episode in the steady state.

The data is read as each run read it; --config.data.KEY=VALUE changes that.
"""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

from dt_jax.cli.parser import CommandParser, split_config_flags
from dt_jax.common.formatting import escape_as_line, format_number
from dt_jax.runtime import console
from dt_jax.runtime.plugin_loader import load_function


def run_command(arguments: list[str]) -> None:
    parser = CommandParser("estimate", __doc__)
    add = parser.add_argument
    add("workdirs", nargs="*", metavar="DIR", help="run directories")
    add(
        "--rule",
        action="append",
        default=[],
        metavar="FILE.py:NAME",
        help="a function to estimate too",
    )
    add(
        "--metric",
        action="append",
        default=[],
        metavar="FILE.py:NAME",
        help="a function like a reward, whose mean per step is reported",
    )
    add("--baseline", metavar="DIR", help="the run, or FILE.py:NAME, over which the gain is")
    add("--data", metavar="SOURCE", help="the dataset; default: each run's training data")
    add("--json", action="store_true", help="print a list with an entry each, and nothing else")
    changes, others = split_config_flags(arguments)
    args = parser.parse_intermixed_args(others)
    parser.check_section("data", changes)
    if not (args.workdirs or args.rule):
        parser.error("give a run directory, or a --rule")

    from dt_jax.tools.ope.api import estimate_runs  # SciPy's statistics are slow to import
    from dt_jax.tools.ope.rule_policy import Rule

    rules = [Rule(reference, load_function(reference, "--rule")) for reference in args.rule]
    metrics = {}
    for reference in args.metric:
        name = reference.rpartition(":")[2]
        metrics[reference if name in metrics else name] = load_function(reference, "--metric")
    if ".py:" in (baseline := args.baseline or ""):
        baseline = Rule(baseline, load_function(baseline, "--baseline"))
    entries = estimate_runs(
        [*args.workdirs, *rules],
        args.data or None,
        changes,
        console.log_warning,
        metrics=metrics,
        baseline=baseline or None,
    )
    lines = (line for entry in entries for line in _format_entry(entry))
    console.log_info(json.dumps(entries, indent=2) if args.json else "\n".join(lines))


def _format_interval(mean: float, interval: list[float]) -> str:
    return "{} (95% interval {} to {})".format(*map(format_number, (mean, *interval)))


def _format_entry(entry: dict[str, Any]) -> Iterator[str]:
    gain = _format_interval(entry["gain"], entry["gain_interval"])
    baseline = f" over {entry['baseline']}" if entry["baseline"] else ""
    yield f"{entry['workdir']}: {entry['verdict']}. It gains {gain}{baseline}."
    yield (
        f"  Its return is {_format_interval(entry['return_mean'], entry['interval'])}, where the "
        f"logs earned {format_number(entry['logged_return'])}."
    )
    for key, prefix in (("metrics", ""), ("travel", "Travel of ")):
        for name, values in entry[key].items():
            yield (
                f"  {prefix}{escape_as_line(name)}, per step: "
                f"{_format_interval(values['mean'], values['interval'])}, where the logs had "
                f"{format_number(values['logged'])}."
            )
    for reason in entry["reasons"]:
        yield textwrap.fill(reason, 100, initial_indent="  - ", subsequent_indent="    ")
