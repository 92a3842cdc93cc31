#!/usr/bin/env bash
# GRPO on sums. Run make_sums.py first. Extra flags are passed on, and override these.
set -euo pipefail
exec megatron-rl train \
  --hf-model HuggingFaceTB/SmolLM2-135M-Instruct \
  --langrl-env-config "$(dirname "$0")/env.yaml" \
  --grpo-prompts-per-step 8 --grpo-group-size 8 --grpo-iterations 1 --grpo-kl-beta 0 \
  --rl-max-new-tokens 16 --seq-length 1024 \
  --train-iters 12 --lr 1e-5 --lr-decay-style linear \
  --eval-interval 4 --rl-prompts-per-eval 64 \
  "$@"
