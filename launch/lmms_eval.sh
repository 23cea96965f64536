#!/usr/bin/env bash
# A Slurm job that scores one nanoVLM checkpoint. It has not been run against lmms-eval itself.
#
#   evaluation:
#     command: [sbatch, --wait, --output, "{run}/eval_results/step_{step}.slurm.log",
#               launch/lmms_eval.sh, "{checkpoint}", "{results}", "mmstar,ocrbench"]
#
# With --wait the command lasts as long as the job, which keeps its checkpoint from being removed.
# Arguments after the tasks go to lmms-eval. LMMS_PYTHON names the Python that has it installed.
#SBATCH --job-name=ds_train-eval
#SBATCH --nodes=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --time=2:00:00
set -euo pipefail
if [[ $# -lt 3 ]]; then
  echo "usage: lmms_eval.sh CHECKPOINT RESULTS.json TASK,TASK [lmms-eval's arguments]" >&2
  exit 2
fi
checkpoint=$1 results=$2 tasks=$3
if [[ -s $results ]]; then exit 0; fi # a requeued run has submitted it twice

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
ds-train export "$checkpoint" "$scratch/model" --format transformers
"${LMMS_PYTHON:-python}" -m lmms_eval --model huggingface --model_args "pretrained=$scratch/model" \
  --tasks "$tasks" --output_path "$scratch/scores" "${@:4}"

# lmms-eval may end with status 0 after a failure, so its file is what counts.
found=$(find "$scratch" -path "$scratch/scores/*results.json" -print -quit)
if [[ -z $found ]]; then
  echo "error: lmms-eval wrote no results." >&2
  exit 1
fi
cp "$found" "$results.partial"
mv "$results.partial" "$results"
