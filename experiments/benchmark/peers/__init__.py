"""The peers' side of the benchmark. It runs in their virtual environment, without dt_jax."""
