#!/usr/bin/env bash
# sbatch --nodes N --gpus-per-node G --time T launch/slurm.sh RECIPE [key=value ...]
#
# One task for each GPU. Five minutes before the time is up, the ranks save and exit, and the job
# is queued again. Slurm passes on the environment, so activate Python's before submitting.
#SBATCH --job-name=ds_train
#SBATCH --exclusive
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export LOCAL_SIZE=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}

# shellcheck disable=SC2016  # each task expands these itself
srun --ntasks-per-node "$LOCAL_SIZE" --cpu-bind none --wait 60 bash -c '
  export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_STEP_NUM_TASKS
  exec python -m ds_train.train --recipe "$@"' rank "$@" &
ranks=$!

is_out_of_time=
trap 'is_out_of_time=yes; scancel --signal USR1 "$SLURM_JOB_ID"' USR1
status=0
wait "$ranks" || status=$?
if [[ $is_out_of_time ]]; then  # the signal ended that wait, and not the ranks
  wait "$ranks"
  scontrol requeue "$SLURM_JOB_ID"
  status=0
fi
exit "$status"
