"""Figure 3: a pretrained PDT's actions at an episode's first step, under three futures."""

from experiments.pdt_paper import histograms


def main() -> None:
    histograms.main(__doc__, "figure3", steps=(0,))


if __name__ == "__main__":
    main()
