#!/bin/bash
# A job that goes on when nodes are taken away:  sbatch examples/preemptible.sbatch train.py ARGS...
#SBATCH --job-name=ssp-preemptible
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=2
#SBATCH --time=04:00:00
#SBATCH --propagate=NONE
# Keep the allocation when a node fails. The first node runs this script, and must stay.
#SBATCH --no-kill
# SIGUSR2 two minutes before the time limit, and on preemption if the site has set
# SlurmctldParameters=preempt_send_user_signal. With B: it goes to ssp-run, which passes it on.
#SBATCH --signal=B:USR2@120
# If the whole job is preempted, run it again. The program resumes from what it saved.
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Go on with three quarters of the ranks, and replace as many as the job began with.
exec ssp-run -n "$SLURM_NTASKS" --min-size $(((3 * SLURM_NTASKS + 3) / 4)) \
  --restarts "$SLURM_NTASKS" --grace 60 "$@"
