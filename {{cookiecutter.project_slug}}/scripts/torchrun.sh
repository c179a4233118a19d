#!/usr/bin/env bash
# Train with one process a GPU. All flags go to train.py, and paths start at the current folder.
#
#   scripts/torchrun.sh --epochs 3      all local GPUs
#   NPROC=2 scripts/torchrun.sh         two processes; without GPUs, on the CPU
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 scripts/torchrun.sh
#                                       and the same on the other node, with NODE_RANK=1
{%- if cookiecutter.task != "minimal" %}
#   scripts/torchrun.sh evaluate.py runs/run_1
{%- endif %}
#
# MASTER_PORT (29500) matters only with several nodes. PYTHON names the interpreter.

trap 'echo "Stopped by SIGTERM before training began." >&2; exit 143' TERM
{% if cookiecutter.env_setup.strip() %}
# A function, so that a sourced script does not take train.py's flags for its own.
# shellcheck disable=SC1090,SC1091
set_up_environment() {
    {{ cookiecutter.env_setup }}
    return
}
set_up_environment
{% endif %}
set -euo pipefail

fail() {
    echo "error: $1" >&2
    exit 2
}

scripts=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
python=${PYTHON:-$(command -v python || echo python3)}
nproc=${NPROC:-gpu}
nnodes=${NNODES:-1}
[[ $nproc =~ ^(gpu|[1-9][0-9]*)$ ]] || fail "NPROC must be a whole number from 1 up, not '$nproc'."
[[ $nnodes =~ ^[1-9][0-9]*$ ]] || fail "NNODES must be a whole number from 1 up, not '$nnodes'."

if ((nnodes == 1)); then
    # Port 0 is any free one, so runs that share a machine never collide.
    meeting=(--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1)
else
    [[ -n ${MASTER_ADDR:-} ]] || fail "with NNODES=$nnodes, set MASTER_ADDR to node 0's address."
    [[ ${NODE_RANK:-} =~ ^(0|[1-9][0-9]*)$ && $NODE_RANK -lt $nnodes ]] ||
        fail "with NNODES=$nnodes, set NODE_RANK to this node's number, from 0 to $((nnodes - 1))."
    meeting=(--node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR")
    meeting+=(--master-port "${MASTER_PORT:-29500}")
fi

exec "$python" "$scripts/launch.py" --nnodes "$nnodes" --nproc-per-node "$nproc" "${meeting[@]}" \
    -- "$@"
