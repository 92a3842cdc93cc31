#!/usr/bin/env bash
# OREAL-7B's published settings, laid out for four nodes of eight 80 GB GPUs. Not yet run on a GPU.
# This is one rank's command, and extra flags override its own:
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 launch/train.sbatch examples/oreal/oreal-7b.sh
set -euo pipefail
exec megatron-rl train \
  --hf-model internlm/OREAL-7B-SFT --bf16 \
  --langrl-env-config "$(dirname "$0")/env.yaml" --rl-output-dir runs/oreal-7b \
  --rl-algorithm oreal --grpo-prompts-per-step 64 --grpo-group-size 16 --grpo-kl-beta 0.01 \
  --rl-default-temperature 1 --rl-default-top-p 0.9 --rl-max-new-tokens 14000 --inference-max-seq-length 16384 \
  --train-iters 90 --oreal-freeze-steps 10 --oreal-positive-weight 1 --oreal-negative-weight 0.5 \
  --lr 5e-7 --min-lr 1e-7 --lr-warmup-iters 10 --weight-decay 0.01 --clip-grad 1 \
  --rl-reward-model-lr 2e-6 --rl-reward-model-min-lr 4e-7 --rl-reward-model-warmup-iters 10 \
  --rl-reward-model-weight-decay 0.01 --rl-reward-model-clip-grad 1 \
  --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer \
  --save-interval 10 --eval-interval 10 \
  "$@"
