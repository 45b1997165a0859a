#!/usr/bin/env bash
# An example to edit. From a shell in which .venv is active, with all paths shared:
#
#   sbatch tools/slurm.sbatch --config=configs/coco.py --workdir=runs/coco ...
#   bash tools/slurm.sbatch --dry-run ...     prints the command and runs nothing
#
# Each task takes one GPU, so keep these two numbers equal.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --nodes=2
#SBATCH --cpus-per-task=8
#SBATCH --job-name=sgcap
#SBATCH --time=04:00:00
# Three to four minutes before that limit, the tasks are told to save and stop. This
# script and srun are not.
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# Whatever the cluster's defaults, the first task to exit must not get the others killed.
launch=(srun --kill-on-bad-exit=0 --wait=0)
if [[ ${SLURM_CPUS_PER_TASK-} ]]; then # Slurm 22.05 and 23.02 do not pass this on.
  launch+=("--cpus-per-task=$SLURM_CPUS_PER_TASK")
fi
launch+=(python -m sgcap_jax.main --distributed)
if [[ ${1-} == --dry-run ]]; then
  shift
  printf '%q ' "${launch[@]}" "$@"
  echo
  exit
fi
if [[ ! ${SLURM_JOB_ID-} ]]; then
  echo "Error: submit this with sbatch, or add --dry-run." >&2
  exit 1
fi

"${launch[@]}" "$@"
status=$?
if ((status == 143)); then # Stopped by SIGTERM, with work left to do.
  # scancel sends SIGTERM too. Without "Incomplete", this would revive a cancelled job.
  scontrol requeue Incomplete "$SLURM_JOB_ID"
fi
exit "$status"
