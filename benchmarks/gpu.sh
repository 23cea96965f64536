#!/usr/bin/env bash
# benchmarks/gpu.sh [WHEELS] [--rehearse] [STAGE...]
# Checks and times the CUDA path on one GPU of 80 GB, with no download. docs/speed.md has the stages.
# WHEELS is a folder of wheels that a host without a network lacks.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
paths=$root
if [[ $# -gt 0 && ! $1 =~ ^(-|[0-9][a-z]?$) ]]; then
  wheels=("$1"/*.whl)
  if [[ ! -f ${wheels[0]} ]]; then
    echo "error: $1 is neither a stage nor a folder of wheels." >&2
    exit 2
  fi
  shift
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  python3 -m pip install --quiet --no-index --no-deps --target "$site" "${wheels[@]}"
  paths+=:$site
fi

# In the background, as bash would hold a signal back until a foreground command has ended.
PYTHONPATH=$paths${PYTHONPATH:+:$PYTHONPATH} python3 -m benchmarks.gpu_stages --spent "$SECONDS" "$@" &
trap 'kill -TERM $!; wait $!' INT TERM HUP
wait $!
