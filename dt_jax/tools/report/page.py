"""The report, as HTML that needs no other file and as Markdown. Names stay text in both."""

import base64
import re
from collections.abc import Sequence

import jinja2

from dt_jax.common.formatting import escape_control_characters
from dt_jax.tools.report import ope_section, plots, tables
from dt_jax.tools.report.groups import SIGNATURE, RunGroup
from dt_jax.tools.report.tables import Comparison, Rows, Table

_SIGNATURE_COMMENT = f"<!-- {SIGNATURE} -->"


def _list_notes(groups: Sequence[RunGroup]) -> list[str]:
    """What the scores mean, once for each source of data."""
    results = {group.data: group.runs[0].result for group in groups}
    return [
        f"Data {data}: {result['note'] if result['final'] else result['held_out']['note']}"
        for data, result in results.items()
    ]


def _as_markdown(text: str) -> str:
    return re.sub(
        r"[\\`*_<>|&~$!#@]|\](?=\()", r"\\\g<0>", escape_control_characters(" ".join(text.split()))
    )


def _build_comparison_tables(comparison: Comparison) -> list[Table]:
    if len(comparison.groups) < 2:
        return []
    return [tables.build_improvement_table(comparison), tables.build_difference_table(comparison)]


def _render_markdown_rows(rows: Rows) -> str:
    header, *body = ([_as_markdown(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def render_summary_table(groups: Sequence[RunGroup]) -> str:
    all_tables = filter(None, [ope_section.build_table(groups), tables.build_score_table(groups)])
    return "\n\n".join(_render_markdown_rows(table.rows) for table in all_tables)


def render_markdown(groups: Sequence[RunGroup]) -> str:
    scores = tables.build_score_table(groups)
    sections = [_SIGNATURE_COMMENT]
    for table in filter(
        None, (ope_section.build_table(groups), ope_section.build_metric_table(groups))
    ):
        sections += [f"## {table.title}", _render_markdown_rows(table.rows), table.note]
    sections += [f"## {scores.title}"] * (len(sections) > 1)
    sections += [
        _render_markdown_rows(scores.rows),
        scores.note,
        *map(_as_markdown, _list_notes(groups)),
    ]
    for comparison in tables.list_comparisons(groups):
        for table in _build_comparison_tables(comparison):
            sections += [f"## {_as_markdown(comparison.title)}: {table.title.lower()}"]
            sections += [_render_markdown_rows(table.rows), table.note]
    return "\n\n".join(sections) + "\n"


def render_html(groups: Sequence[RunGroup]) -> str:
    loader = jinja2.PackageLoader("dt_jax", "tools/report")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    explanations = [
        (name, figures)
        for name, estimate in ope_section.list_estimates(groups)
        if (figures := ope_section.render_explanation(estimate))
    ]
    gains = ope_section.plot_gains(groups)
    page = templates.get_template("page.html").render(
        signature=_SIGNATURE_COMMENT,
        scores=tables.build_score_table(groups),
        notes=_list_notes(groups),
        estimated=ope_section.build_table(groups),
        gains=gains and plots.render_svg(gains),
        metrics=ope_section.build_metric_table(groups),
        explanations=explanations,
        contests=tables.list_comparisons(groups),
        comparisons=_build_comparison_tables,
        charts=plots.render_charts,
        colours=plots.COLORS,
        base64=base64.b64encode,
    )
    return escape_control_characters(page)
