"""Report finished runs. Runs that differ only in their seed are reported together.

The suffix of --out selects the format:
  .html              a self-contained page, and its tables as Markdown beside it
  .tex, .csv, .json  a table of datasets by methods
  .pdf, .png         the learning curves
"""

from dt_jax.cli.parser import CommandParser
from dt_jax.reporting import write_report
from dt_jax.runtime import console


def run_command(arguments: list[str]) -> None:
    parser = CommandParser("report", __doc__)
    add = parser.add_argument
    add("directories", nargs="+", metavar="DIR", help="run directories, or their parents")
    add("--out", default="report.html", metavar="FILE", help="default: report.html")
    add(
        "--label",
        action="append",
        default=[],
        metavar="DIR=TEXT",
        help="names DIR's runs in a table or figure",
    )
    args = parser.parse_args(arguments)
    console.log_info(write_report(args.directories, args.out, labels=args.label))
