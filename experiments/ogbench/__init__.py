"""OGBench (Park et al., 2025): tasks and goals that are named after the play was logged."""
