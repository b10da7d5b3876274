#!/bin/bash
# Submit it from the environment that has ssp-coll:  sbatch examples/train.sbatch train.py ARGS...
#SBATCH --job-name=ssp-train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
# One core computes, and the other leaves room for the rank's progress thread.
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
# Verbs needs locked memory, so do not take the login node's lower limit along.
#SBATCH --propagate=NONE
set -euo pipefail

exec ssp-run -n "$SLURM_NTASKS" "$@"
