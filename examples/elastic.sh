#!/usr/bin/env bash
# examples/elastic.sh FIRST_HOST /shared/corpus.txt /shared/runs/first [more flags]
# Run this on each of one to three hosts, whenever it is free. FIRST_HOST holds the rendezvous, and must stay.
set -euo pipefail

# Without this, torch 2.13's agents time out when a host joins.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# A join, a leave and a loss each restart the ranks, so allow many. --resume starts the run if there is none.
# Under --zero 0 every host has the whole state, so the survivors of a lost one save the last step.
exec torchrun --nnodes 1:3 --nproc-per-node "${RANKS_PER_HOST:-auto}" --max-restarts 1000 \
    --rdzv-backend c10d --rdzv-endpoint "$1" --rdzv-id "$3" --rdzv-conf last_call_timeout=2,keep_alive_interval=2 \
    -m samestep train "$2" --out "$3" --resume --zero 0 "${@:4}"
