#!/usr/bin/env bash
#SBATCH --job-name=dt_jax
#SBATCH --array=0-5
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@120
#
# A sweep of six runs, one for each job of the array. Further arguments go to dt-jax.
#
#   sbatch experiments/cluster/sweep.sbatch
#   dt-jax report runs/sweep
#
# Slurm's signal makes a run save before its time is up. Submit the array again to go on.
set -euo pipefail

exec dt-jax --config="${CONFIG:-configs/dt_hopper.py:paper}" --workdir="${WORKDIR:-runs/sweep}" \
  --sweep=optimizer.learning_rate=1e-4,3e-4 --sweep=seed=0,1,2 \
  --sweep_index="$SLURM_ARRAY_TASK_ID" "$@"
