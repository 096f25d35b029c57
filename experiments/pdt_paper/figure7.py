"""Figure 7: the fine-tuning curves of PDT, ODT and Rewardless-DT."""

from experiments.common import findings
from experiments.common.runner import command_line
from experiments.pdt_paper import CURVE_DATASETS, by_method


def main() -> None:
    with command_line(__doc__, CURVE_DATASETS) as (runner, _):
        findings.write_curves(runner, "figure7", by_method(runner, "pdt", "odt", "rewardless_dt"))


if __name__ == "__main__":
    main()
