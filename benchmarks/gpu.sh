#!/usr/bin/env bash
# benchmarks/gpu.sh [WHEELS]
# Runs the GPU tests, then times Lumina 2B from random weights on 1024 x 1024 latents' worth of
# tokens. Needs no download. WHEELS is a folder of wheels that a host without a network lacks.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [[ $# -gt 0 ]]; then
  python3 -m pip install --quiet --no-index --no-deps --target "$work/site" "$1"/*.whl
fi
export PYTHONPATH=$PWD:$work/site

# The timeout plugin is optional here: the tests' ranks have a deadline of their own.
python3 -m pytest -m gpu -o addopts=--import-mode=importlib

# 128 px of pixels make the same 4,096 patches as 1024 px of latents.
python3 -m ds_train train lumina/finetune "run.dir=$work/run" model.init_from=null \
  'encoders={text: {path: builtin}, vae: null}' 'data.sources=[{path: builtin:scenes}]' \
  'data.resolutions=[128]' 'train={steps: 8, batch_size: 8, micro_batch_tokens: 17408}' \
  ema.decay=null log.every=2 'sample.prompts=[]'
tail -n 1 "$work/run/metrics.jsonl"
