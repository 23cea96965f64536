#!/usr/bin/env bash
# benchmarks/gpu.sh [WHEELS]
# Runs the tests marked gpu, then benchmarks/speed.py, on one GPU of 80 GB and with no download.
# WHEELS is a folder of wheels that a host without a network lacks: the dependencies in
# pyproject.toml, pycocotools among them. The logs and speed.json go to $OUT, or runs/gpu.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=$(realpath -m "${OUT:-$root/runs/gpu}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [[ $# -gt 0 ]]; then
  python3 -m pip install --quiet --no-index --no-deps --target "$work/site" "$1"/*.whl
fi
cd "$root"
mkdir -p "$out"
export PYTHONPATH=$root:$work/site HF_HUB_OFFLINE=1

# A failed test does not cost the figures, nor a failed case the others.
status=0
# The timeout plugin is optional here: the tests' ranks have a deadline of their own.
python3 -m pytest -m gpu -o addopts=--import-mode=importlib 2>&1 | tee "$out/tests.txt" || status=1
python3 benchmarks/speed.py --json "$out/speed.json" 2>&1 | tee "$out/speed.txt" || status=1
echo "In all $SECONDS s. The results are in $out."
exit $status
