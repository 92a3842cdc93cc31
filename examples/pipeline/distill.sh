#!/usr/bin/env bash
# Distil SmolLM2-360M-Instruct into the 135M model, on its own answers to sums. Extra flags override these.
set -euo pipefail
here=$(dirname "$0")
python "$here/make_data.py"
exec megatron-rl train --rl-algorithm distill --rl-distill-loss full \
  --hf-model HuggingFaceTB/SmolLM2-135M-Instruct --rl-teacher-model HuggingFaceTB/SmolLM2-360M-Instruct \
  --langrl-env-config "$here/distill.yaml" \
  --grpo-prompts-per-step 16 --rl-max-new-tokens 32 --seq-length 1024 \
  --train-iters 32 --lr 5e-5 --lr-decay-style linear --rl-prompts-per-eval 64 \
  "$@"
