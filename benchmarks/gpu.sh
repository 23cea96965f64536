#!/usr/bin/env bash
# benchmarks/gpu.sh [WHEELS]
# Runs the GPU tests, then times each family from random weights on sequences of the published
# length. Needs no download. WHEELS is a folder of wheels that a host without a network lacks:
# the dependencies in pyproject.toml, pycocotools among them.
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
rm -r "$work/run"

# The sizes of nanoVLM 460M, with each scene enlarged to 13 or 17 tiles.
python3 -m ds_train train nanovlm/460m "run.dir=$work/run" 'data.sources=[{path: builtin:scenes}]' \
  'model.vision={path: null, width: 768, layers: 12, heads: 12, mlp_width: 3072}' \
  'model.vision={patch_size: 16, tile_size: 512}' \
  'model.language={path: null, width: 960, layers: 32, heads: 15, kv_heads: 5, mlp_width: 2560}' \
  'train={steps: 8, batch_tokens: 32768}' log.every=2
tail -n 1 "$work/run/metrics.jsonl"
rm -r "$work/run"

# Three of LLaDA2 mini's twenty layers, which is what one GPU holds with their moments.
python3 -m ds_train train llada2/mini "run.dir=$work/run" 'model={init_from: null, layers: 3}' \
  deepspeed=zero3 'data.sources=[{path: builtin:sorting}]' 'validation.sources=[]' train.steps=8 \
  log.every=2
tail -n 1 "$work/run/metrics.jsonl"
rm -r "$work/run"

# Four of the published layers of each expert, and two of the ViT. 128 px of pixels make the same
# 4,096 tokens as 1024 px of latents.
for recipe in bagel/finetune llada_o/finetune; do
  python3 -m ds_train train "$recipe" "run.dir=$work/run" encoders.vae=null \
    'model={init_from: null, language: {layers: 4, vocabulary: 1}, vision: {layers: 3}}' \
    'images.latents={max_side: 128, min_side: 128}' ema.decay=null log.every=2 \
    'data.sources=[builtin:scenes, builtin:edits, builtin:questions]' \
    'train={steps: 6, batch_tokens: 32768}' chat.max_tokens=32768
  tail -n 1 "$work/run/metrics.jsonl"
  rm -r "$work/run"
done

python3 benchmarks/loss_memory.py
python3 benchmarks/attention_memory.py
