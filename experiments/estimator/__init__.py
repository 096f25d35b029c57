"""The benchmark of `dt-jax estimate` against true returns. `docs/estimate.md` has what it gave."""
