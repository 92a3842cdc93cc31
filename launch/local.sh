#!/usr/bin/env bash
# Run a recipe, or any `megatron-rl train ...`, on this machine under torchrun:
#   [RANKS=2] launch/local.sh RECIPE [flags]
# RECIPE may be a config file, which ends in .yaml.
# RANKS defaults to the number of GPUs, or else 1. Ctrl-C or SIGTERM saves and stops; Ctrl-\ kills.
set -euo pipefail

refuse() { echo "error: $*" >&2; exit 2; }

[[ $# -gt 0 && $1 != -* ]] || refuse "usage: [RANKS=N] launch/local.sh RECIPE [flags]"
command -v megatron-rl >/dev/null || PATH=$(cd "$(dirname "$0")/.." && pwd)/.venv/bin:$PATH
command -v megatron-rl >/dev/null || refuse "megatron-rl is not on PATH; run make setup, or pip install ."
[[ $1 != *.yaml && $1 != *.yml ]] || set -- megatron-rl train --config "$@"
[[ -x $(command -v "$1") ]] || refuse "$1 is neither an executable file nor a command"
ranks=${RANKS:-$(python3 -W ignore -c 'import torch; print(max(torch.cuda.device_count(), 1))')}
[[ $ranks =~ ^[1-9][0-9]*$ ]] || refuse "RANKS must be a number from 1, not '$ranks'"

[[ $OSTYPE == darwin* ]] && loopback=lo0 || loopback=lo
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$loopback}

# As one word with each $ doubled: torchrun reads a flag that abbreviates several of its own, and expands templates.
command=$(printf '%q ' "$@")
command=${command//\$/\$\$}

# torchrun kills its ranks 30 seconds after it gets a signal, and torch 2.11 has no setting for that. So it runs
# in its own process group, out of the terminal's reach, and signals go straight to the ranks once there are any.
set -m
torchrun --nproc-per-node "$ranks" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
  --no-python bash -c "exec $command" </dev/null &
torchrun=$!
set +m
signal_ranks() { pkill "-$1" -P $torchrun || kill "-$1" $torchrun 2>/dev/null || true; }
trap 'signal_ranks TERM' TERM HUP
trap 'signal_ranks TERM; trap "signal_ranks KILL" INT' INT # a second Ctrl-C leaves at once
trap 'signal_ranks KILL' QUIT

while kill -0 $torchrun 2>/dev/null; do wait $torchrun || true; done # a trapped signal interrupts wait
wait $torchrun
