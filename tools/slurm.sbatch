#!/usr/bin/env bash
# An example to edit. From a shell in which .venv is active, with all paths shared:
#
#   sbatch tools/slurm.sbatch --config=configs/coco.py --workdir=runs/coco ...
#   bash tools/slurm.sbatch --dry-run ...     prints the command and runs nothing
#
# Under Slurm, JAX gives each task one GPU, so keep these two numbers equal.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --nodes=2
#SBATCH --cpus-per-task=8
#SBATCH --job-name=sgcap
#SBATCH --time=04:00:00
# Three minutes before that limit, the tasks are told to save and stop.
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

launch=(srun python -m sgcap_jax.main --distributed)
if [[ ${1-} == --dry-run ]]; then
  shift
  printf '%q ' "${launch[@]}" "$@"
  echo
  exit
fi

"${launch[@]}" "$@"
status=$?
if ((status == 143)); then # Stopped by SIGTERM, with work left to do.
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
