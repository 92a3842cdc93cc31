#!/usr/bin/env bash
# GRPO on pictures. Run make_pictures.py first. Extra flags are passed on, and override these.
# Each picture is one tile of half the usual side, which a CPU encodes quickly and the model has yet to learn to read.
set -euo pipefail
exec megatron-rl train \
  --hf-model HuggingFaceTB/SmolVLM-256M-Instruct \
  --langrl-env-config "$(dirname "$0")/env.yaml" \
  --rl-image-size 256 --rl-image-tile-size 256 --no-rl-image-splitting \
  --grpo-prompts-per-step 8 --grpo-group-size 8 --grpo-iterations 1 --grpo-kl-beta 0 \
  --rl-max-new-tokens 2 --seq-length 1024 \
  --train-iters 10 --lr 1e-5 --lr-decay-style linear \
  --eval-interval 5 --rl-prompts-per-eval 48 \
  "$@"
