#!/usr/bin/env bash
# GRPO on episodes with a tool, on a CPU. Extra flags are passed on, and override these.
set -euo pipefail
exec megatron-rl train \
  --hf-model HuggingFaceTB/SmolLM2-135M-Instruct \
  --langrl-env-config "$(dirname "$0")/env.yaml" \
  --grpo-prompts-per-step 4 --grpo-group-size 8 --grpo-iterations 1 --grpo-kl-beta 0 \
  --rl-max-new-tokens 32 --seq-length 1024 \
  --train-iters 8 --lr 1e-5 --lr-decay-style linear --eval-interval 4 --rl-eval-temperature 1 \
  "$@"
