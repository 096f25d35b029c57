"""Writes the report of finished runs. It is above `presets`, which define the papers' settings."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from dt_jax import presets
from dt_jax.common.errors import UserError
from dt_jax.runtime import console
from dt_jax.runtime.atomic_write import check_output_file, write_atomically
from dt_jax.tools.report import paper_table
from dt_jax.tools.report.groups import SIGNATURE, RunGroup, apply_labels, find_groups
from dt_jax.tools.report.paper_scores import find_paper_score

_TABLE_RENDERERS = {
    ".tex": paper_table.render_latex,
    ".csv": paper_table.render_csv,
    ".json": paper_table.render_json,
}


def write_report(
    directories: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] = "report.html",
    *,
    labels: Mapping[str, str] | Sequence[str] = (),
) -> str:
    """Reports finished runs, as `dt-jax report` does.

    Args:
        directories: Run directories, or their parents.
        out: The file to write. Its suffix selects the format.
        labels: The name in a table or figure of each directory's runs, by directory.

    Returns:
        The summary table, as Markdown.

    Raises:
        UserError: If a directory holds no readable run, or `out` exists and is not a report.
    """
    from dt_jax.tools.report import page  # Matplotlib is slow to import

    if isinstance(directories, str | os.PathLike):
        directories = [directories]
    if isinstance(labels, Mapping):
        labels = [f"{directory}={label}" for directory, label in labels.items()]
    path = check_output_file(os.fspath(out), ".html", *_TABLE_RENDERERS, ".pdf", ".png")
    groups = find_groups([os.fspath(name) for name in directories], console.log_warning)
    apply_labels(groups, labels)
    for group in groups:
        group.paper_score = find_paper_score(group, presets.experiment)
    outputs = _render_outputs(groups, path)
    signature = paper_table.CSV_HEADER if path.suffix.lower() == ".csv" else SIGNATURE
    for output_path in outputs:
        if output_path.exists() and signature.encode() not in output_path.read_bytes():
            raise UserError(f"{output_path} exists and is not a report, so choose another --out.")
    for output_path, content in outputs.items():
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_bytes(content)
    console.log_warning(f"Wrote {' and '.join(map(str, outputs))}.")
    return page.render_summary_table(groups)


def _render_outputs(groups: Sequence[RunGroup], path: Path) -> dict[Path, bytes]:
    from dt_jax.tools.report import page, paper_figure

    if (suffix := path.suffix.lower()) in _TABLE_RENDERERS:
        return {path: _TABLE_RENDERERS[suffix](groups)}
    if suffix != ".html":
        return {path: paper_figure.render_figure(groups, suffix[1:])}
    return {
        path: page.render_html(groups).encode(),
        path.with_suffix(".md"): page.render_markdown(groups).encode(),
    }
