#!/usr/bin/env bash
# GRPO on an agent that is written with OpenAI's client, on a CPU. Extra flags are passed on, and override these.
set -euo pipefail
exec megatron-rl train \
  --hf-model HuggingFaceTB/SmolLM2-135M-Instruct \
  --langrl-env-config "$(dirname "$0")/env.yaml" \
  --grpo-prompts-per-step 8 --grpo-group-size 8 --grpo-iterations 1 --grpo-kl-beta 0 \
  --rl-max-new-tokens 80 --seq-length 2048 \
  --train-iters 8 --lr 1e-5 --lr-decay-style linear \
  --eval-interval 8 --rl-prompts-per-eval 64 \
  "$@"
