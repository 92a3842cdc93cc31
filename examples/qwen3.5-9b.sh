#!/usr/bin/env bash
# Qwen3.5-9B on one node of eight 80 GB GPUs: tensor parallel 2, data parallel 4.
# Install flash-linear-attention, and on an H100 with Triton before 3.7.1 also tilelang.
# What has run, on CPUs: a dry run of these flags at this size, and tiny random models of the family in training.
# Neither the released weights nor a GPU has.
# This is one rank's command, and extra flags override its own:
#   launch/local.sh examples/qwen3.5-9b.sh
set -euo pipefail
exec megatron-rl train \
  --hf-model Qwen/Qwen3.5-9B --bf16 \
  --langrl-env-config "$(dirname "$0")/gsm8k/env.yaml" --rl-output-dir runs/qwen3.5-9b \
  --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer \
  --inference-max-seq-length 9216 --rl-max-new-tokens 8192 \
  --grpo-prompts-per-step 64 --grpo-group-size 16 --grpo-iterations 1 --grpo-kl-beta 0 \
  --grpo-clamp-eps-lower 0.2 --grpo-clamp-eps-upper 0.2 \
  --rl-inference-logprobs-is-correction --rl-importance-sampling-truncation-coef 2 \
  --train-iters 100 --lr 1e-6 --lr-decay-style constant \
  --eval-interval 20 --rl-prompts-per-eval 256 --rl-eval-temperature 0.6 --save-interval 20 \
  "$@"
