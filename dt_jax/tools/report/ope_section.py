"""What `dt-jax estimate` found: gains over the logs, and how a policy acts."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from dt_jax.common.formatting import escape_as_line, format_number
from dt_jax.tools.report import plots
from dt_jax.tools.report.groups import RunGroup
from dt_jax.tools.report.tables import Table

_LONGEST_LABEL, _MAX_TICKS = 26, 12
_VERDICT_COLOURS = {"better": plots.COLORS[2], "worse": plots.COLORS[1]}


def list_estimates(groups: Sequence[RunGroup]) -> list[tuple[str, dict[str, Any]]]:
    """By name: the runs' estimates, and then those of the rules that were estimated beside them."""
    runs = [(str(r.directory), r.estimate) for group in groups for r in group.runs if r.estimate]
    rules = {
        (rule["workdir"], rule["logged_return"]): rule
        for _, estimate in runs
        for rule in estimate["rules"]
    }
    return [*runs, *((name, rule) for (name, _), rule in rules.items())]


def _format_with_interval(estimate: dict[str, Any], mean: str, interval: str) -> str:
    if estimate[mean] is None:
        return ""
    return "{} [{}, {}]".format(*map(format_number, (estimate[mean], *estimate[interval])))


def build_table(groups: Sequence[RunGroup]) -> Table | None:
    rows = [
        [
            name,
            estimate["verdict"]
            + (f" (against {estimate['baseline']})" if estimate["baseline"] else ""),
            _format_with_interval(estimate, "gain", "gain_interval"),
            _format_with_interval(estimate, "return_mean", "interval"),
            format_number(estimate["logged_return"]),
            " ".join(estimate["reasons"]),
        ]
        for name, estimate in list_estimates(groups)
    ]
    header = ["Policy", "Verdict", "Gain", "Estimated return", "Logged return", "Why not trusted"]
    note = "These figures are estimated from the logs alone. Brackets are 95% intervals."
    return Table("Estimated returns", [header, *rows], note) if rows else None


def build_metric_table(groups: Sequence[RunGroup]) -> Table | None:
    rows = [
        [
            name,
            prefix + label,
            _format_with_interval(values, "mean", "interval"),
            format_number(values["logged"]),
        ]
        for name, estimate in list_estimates(groups)
        for key, prefix in (("metrics", ""), ("travel", "travel of "))
        for label, values in estimate[key].items()
    ]
    note = "Travel is an action's mean absolute change, or for text its rate of switching."
    header = ["Policy", "Metric", "Estimated", "Logged"]
    return Table("Metrics per step", [header, *rows], note) if rows else None


def plot_gains(groups: Sequence[RunGroup]) -> Figure | None:
    """Each policy's gain and its interval, side by side."""
    if not (
        estimates := [(name, e) for name, e in list_estimates(groups) if e["gain"] is not None]
    ):
        return None
    figure = Figure(figsize=(7, 0.9 + 0.4 * len(estimates)), layout="constrained")
    axes = plots.apply_style(figure.subplots())
    axes.axvline(0, color="black", linewidth=1)
    for row, (_, estimate) in enumerate(estimates):
        colour = _VERDICT_COLOURS.get(estimate["verdict"], "grey")
        axes.plot(estimate["gain_interval"], [row, row], color=colour, linewidth=2.5)
        axes.plot(estimate["gain"], row, "o", color=colour)
    names = [f"{_shorten_path(name)}: {estimate['verdict']}" for name, estimate in estimates]
    axes.set_yticks(range(len(estimates)), names, parse_math=False)
    has_baseline = any(estimate["baseline"] for _, estimate in estimates)
    axes.set(
        ylim=(len(estimates) - 0.5, -0.5),
        xlabel=(
            f"gain over {'its baseline' if has_baseline else 'the logging policy'}, in an episode"
        ),
    )
    return figure


def _shorten_path(name: str) -> str:
    """The end of a path tells more than its start."""
    return _shorten_label(escape_as_line(name)[::-1])[::-1]


def plot_time_series(series: Sequence[dict[str, Any]]) -> Figure:
    """Plots one panel per quantity, with the policy beside the behavior policy."""
    figure = Figure(figsize=(9, 0.7 + 1.1 * len(series)), layout="constrained")
    panels = figure.subplots(len(series), sharex=True, squeeze=False)[:, 0]
    for axes, item in zip(map(plots.apply_style, panels), series, strict=True):
        style = {"drawstyle": "steps-post", "linewidth": 1.2}
        axes.plot(item["behavior"], color="grey", label="the logging policy", **style)
        axes.plot(item["policy"], color=plots.COLORS[0], label="this policy", **style)
        axes.set_title(_shorten_label(item["name"]), loc="left", fontsize=9, parse_math=False)
        if labels := list(map(_shorten_label, item["categories"][:_MAX_TICKS])):
            axes.set_yticks(range(len(labels)), labels, parse_math=False)
    panels[-1].set_xlabel("step")
    figure.legend(handles=panels[0].lines, loc="outside upper right", ncols=2, frameon=False)
    return figure


def plot_sensitivities(sensitivities: Sequence[dict[str, Any]]) -> Figure:
    """Plots one panel per action, with a bar for each of its most influential observations."""
    by_action: dict[str, list[dict[str, Any]]] = {}
    for item in sorted(sensitivities, key=lambda item: (item["action"], -abs(item["effect"]))):
        by_action.setdefault(item["action"], []).append(item)
    bar_count = min(max(map(len, by_action.values())), _MAX_TICKS)
    columns = min(len(by_action), 2)
    rows = -(-len(by_action) // columns)
    figure = Figure(figsize=(4.5 * columns, rows * (0.9 + 0.25 * bar_count)), layout="constrained")
    for index, (action, items) in enumerate(by_action.items(), 1):
        axes, items = plots.apply_style(figure.add_subplot(rows, columns, index)), items[:bar_count]
        axes.barh(range(len(items)), [item["effect"] for item in items], color=plots.COLORS[0])
        labels = [
            f"{_shorten_label(item['observation'])} ({format_number(item['slope'], 2)})"
            for item in items
        ]
        axes.set_yticks(range(len(items)), labels, parse_math=False)
        axes.set_title(_shorten_label(action), loc="left", fontsize=9, parse_math=False)
        axes.axvline(0, color="black", linewidth=1)
        axes.invert_yaxis()
    return figure


def render_explanation(estimate: dict[str, Any]) -> list[tuple[str, bytes]]:
    """Returns the description and the SVG of each figure that `estimate` has the data for."""
    figures = (
        ("Simulated time series", "time_series", plot_time_series),
        ("Sensitivities", "sensitivities", plot_sensitivities),
    )
    return [
        (title, plots.render_svg(plot(estimate[key])))
        for title, key, plot in figures
        if estimate[key]
    ]


def _shorten_label(label: str) -> str:
    label = escape_as_line(label)
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"
