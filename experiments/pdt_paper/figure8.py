"""Figure 8: a pretrained PDT's actions at an episode's steps 500 and 1000, under three futures."""

from experiments.pdt_paper import histograms


def main() -> None:
    histograms.main(__doc__, "figure8", steps=(499, 999))


if __name__ == "__main__":
    main()
