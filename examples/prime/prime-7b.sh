#!/usr/bin/env bash
# PRIME-7B's published settings, laid out for one node of eight 80 GB GPUs. Not yet run on a GPU.
# The number of steps is this recipe's own. Every node needs the sandbox that env.yaml names.
# This is one rank's command, and extra flags override its own:
#   launch/local.sh examples/prime/prime-7b.sh
set -euo pipefail
exec megatron-rl train \
  --hf-model PRIME-RL/Eurus-2-7B-SFT --bf16 \
  --langrl-env-config "$(dirname "$0")/env.yaml" --rl-output-dir runs/prime-7b \
  --rl-algorithm prime --grpo-prompts-per-step 64 --grpo-group-size 4 \
  --rl-oversample-factor 4 --rl-accuracy-bounds 0.2 0.8 --rl-filter-cut-off \
  --rl-max-new-tokens 3072 --inference-max-seq-length 4096 \
  --train-iters 240 --lr 5e-7 --lr-decay-style constant --clip-grad 1 \
  --prime-beta 0.05 --prime-loss ce --prime-update before --prime-batch-size 64 \
  --rl-reward-model-lr 1e-6 --rl-reward-model-weight-decay 0 --rl-reward-model-clip-grad 10 \
  --tensor-model-parallel-size 4 --sequence-parallel --use-distributed-optimizer \
  --save-interval 16 --eval-interval 16 --rl-prompts-per-eval 512 \
  "$@"
