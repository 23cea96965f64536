#!/usr/bin/env bash
# launch/multinode.sh HOSTFILE RECIPE [key=value ...]
#
# Run it once, in a folder that all hosts share, and it reaches them by ssh and pdsh. Without ssh,
# run it on every host with NODE_RANK set to the host's place in the file, counted from 0.
#
#   MASTER_ADDR, MASTER_PORT   where the ranks meet; by default the first host, and 29500
#   SSH_PORT                   by default ssh's own
#   FORWARD                    more variables for the ranks, as a regular expression
set -euo pipefail
if [[ $# -lt 2 || ! -f $1 ]]; then
  sed -n '2,9s/^# \?//p' "$0" >&2
  exit 2
fi
mapfile -t hosts < <(awk '!/^[[:space:]]*(#|$)/ { print $1 }' "$1")
export MASTER_ADDR=${MASTER_ADDR:-${hosts[0]}} MASTER_PORT=${MASTER_PORT:-29500}

start_here() {
  if [[ -n ${HANDOVER:-} ]]; then
    (
      while [[ -e $HANDOVER ]] && kill -0 $$; do sleep 1; done
      kill $$
    ) &>/dev/null &
  fi
  # DeepSpeed logs its arguments, and overrides may hold credentials.
  local overrides=("${@:3}") place
  for place in "${!overrides[@]}"; do export "DS_TRAIN_OVERRIDE_$place=${overrides[place]}"; done
  deepspeed --hostfile "$1" --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" \
    --no_ssh --node_rank "$NODE_RANK" --module ds_train.train --recipe "$2" &
  # Straight to the ranks, as DeepSpeed would give them only 30 seconds to save.
  trap 'pkill -TERM -P "$(pgrep -d, -P $!)" 2>/dev/null || kill $!' TERM INT USR1
}

# DeepSpeed's own use of pdsh logs the variables that it forwards, and lets the far shell split the
# arguments. Here both travel in a private file, whose removal asks the hosts to stop.
start_everywhere() {
  handover=$(mktemp -p "$PWD" .ds_train-launch.XXXXXX)
  trap 'rm -f "$handover"' EXIT TERM INT USR1
  (
    while kill -0 $$; do sleep 1; done
    rm -f "$handover" # even after SIGKILL
  ) &>/dev/null &
  local wanted='(|PYTHON|LD_LIBRARY_)PATH|XDG_CACHE_HOME|OMP_NUM_THREADS|(https?|no)_proxy'
  wanted+='|(HTTPS?|NO)_PROXY|(MASTER|DS|HF|GLOO|NCCL|TORCH|PYTORCH|AWS|GOOGLE|AZURE|FSSPEC|FI)_.*'
  wanted+='|(CUDA|CUBLAS|CUDNN|TRITON|TORCHINDUCTOR|TORCHDYNAMO)_.*'
  {
    # The hostfile says which GPUs a host uses, and this host's own list need not fit the others.
    local names
    names=$(compgen -e | grep -Ex "$wanted" | grep -vx CUDA_VISIBLE_DEVICES)
    for name in $names $(compgen -e | grep -Ex "${FORWARD:-PATH}"); do
      value=${!name}
      echo "export $name=${value@Q}"
    done
    for place in "${!hosts[@]}"; do
      echo "[[ \$1 == ${hosts[place]@Q} ]] && export NODE_RANK=$place"
    done
    echo "cd ${PWD@Q} && HANDOVER=${handover@Q} exec bash ${0@Q} ${*@Q}"
  } >"$handover"

  export PDSH_SSH_ARGS_APPEND="${PDSH_SSH_ARGS_APPEND:-} -o ServerAliveInterval=40"
  PDSH_SSH_ARGS_APPEND+=${SSH_PORT:+ -p $SSH_PORT}
  local file=${handover@Q} everywhere=(pdsh -R ssh -S -f 1024 -w "$(IFS=, && echo "${hosts[*]}")")
  if ! "${everywhere[@]}" "test -r ${file//%/%%}"; then
    echo "error: those hosts cannot be reached by ssh, or do not share $PWD." >&2
    exit 2
  fi
  setsid "${everywhere[@]}" "bash ${file//%/%%} %h" & # out of Ctrl-C's reach, to relay the rest
}

if [[ -n ${NODE_RANK:-} ]]; then start_here "$@"; else start_everywhere "$@"; fi
while true; do # a signal ends the wait, and not the job
  wait $! && status=0 || status=$?
  kill -0 $! 2>/dev/null || exit "$status"
done
