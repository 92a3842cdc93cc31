#!/usr/bin/env bash
# OREAL on the quickstart's sums, on a CPU. Run ../quickstart/make_sums.py first. Extra flags override these.
set -euo pipefail
exec megatron-rl train \
  --hf-model HuggingFaceTB/SmolLM2-135M-Instruct \
  --langrl-env-config "$(dirname "$0")/../quickstart/env.yaml" \
  --rl-algorithm oreal --grpo-prompts-per-step 8 --grpo-group-size 8 --rl-max-new-tokens 16 --seq-length 1024 \
  --train-iters 16 --oreal-freeze-steps 4 --lr 2e-5 --min-lr 4e-6 --rl-reward-model-lr 1e-4 \
  --eval-interval 4 --rl-prompts-per-eval 64 \
  "$@"
