#!/usr/bin/env bash
# A Slurm job that scores one nanoVLM checkpoint.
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
"${LMMS_PYTHON:-python}" - "$scratch/model" --tasks "$tasks" --output_path "$scratch/scores" \
  "${@:4}" << 'END'
import json
import sys
from pathlib import Path

import torch
from lmms_eval.__main__ import cli_evaluate
from lmms_eval.models.chat import huggingface

model = Path(sys.argv.pop(1))
has_gpu = torch.cuda.is_available()


class Generating:
    """Its wrapper takes every model for an AutoModel, which cannot generate, and always in bf16."""

    @staticmethod
    def from_pretrained(path, torch_dtype, **options):
        options["dtype"] = torch_dtype if has_gpu else torch.float32
        return huggingface.AutoModelForImageTextToText.from_pretrained(path, **options)


huggingface.AutoModel = Generating
# A batch that is padded on the right would be answered after its padding.
config = model / "tokenizer_config.json"
config.write_text(json.dumps(json.loads(config.read_bytes()) | {"padding_side": "left"}))
# The only code in such an export is the processor that ds_train writes for nanoVLM's tiles.
arguments = f"pretrained={model},trust_remote_code={any(model.glob('*.py'))}"
if not has_gpu:
    arguments += ",device_map=cpu"
    sys.argv += ["--device", "cpu"]
sys.argv[1:1] = ["--model", "huggingface", "--model_args", arguments]
cli_evaluate()
END

# lmms-eval may end with status 0 after a failure, so its file is what counts.
found=$(find "$scratch" -path "$scratch/scores/*results.json" -print -quit)
if [[ -z $found ]]; then
  echo "error: lmms-eval wrote no results." >&2
  exit 1
fi
cp "$found" "$results.partial"
mv "$results.partial" "$results"
