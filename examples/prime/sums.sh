#!/usr/bin/env bash
# PRIME on the quickstart's sums, on a CPU. Run ../quickstart/make_sums.py first. Extra flags override these.
# At first nearly every group has a cut-off response, so that filter is off.
set -euo pipefail
exec megatron-rl train \
  --hf-model HuggingFaceTB/SmolLM2-135M-Instruct \
  --langrl-env-config "$(dirname "$0")/../quickstart/env.yaml" \
  --rl-algorithm prime --grpo-prompts-per-step 8 --grpo-group-size 4 --rl-max-new-tokens 16 --seq-length 1024 \
  --rl-oversample-factor 2 --no-rl-filter-cut-off \
  --train-iters 8 --lr 1e-5 --lr-decay-style linear --rl-reward-model-lr 1e-5 \
  --eval-interval 2 --rl-prompts-per-eval 64 \
  "$@"
