#!/usr/bin/env bash
# Qwen3.5-35B-A3B on four nodes of eight 80 GB GPUs.
# Install flash-linear-attention, and on an H100 with Triton before 3.7.1 also tilelang.
# Training: tensor parallel 2, pipeline 2, experts over each node's 8 GPUs. Generation splits only the experts.
# What has run, on CPUs: a dry run of these flags at this size, and tiny random models of the family in training.
# Neither the released weights nor a GPU has.
# This is one rank's command, and extra flags override its own:
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 launch/train.sbatch examples/qwen3.5-35b-a3b.sh
set -euo pipefail
exec megatron-rl train \
  --hf-model Qwen/Qwen3.5-35B-A3B --bf16 \
  --langrl-env-config "$(dirname "$0")/gsm8k/env.yaml" --rl-output-dir runs/qwen3.5-35b-a3b \
  --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --use-distributed-optimizer \
  --expert-model-parallel-size 8 --expert-tensor-parallel-size 1 \
  --rl-inference-tensor-model-parallel-size 1 --rl-inference-pipeline-model-parallel-size 1 \
  --moe-enable-routing-replay --rl-verify-model-weights-swap \
  --inference-max-seq-length 9216 --rl-max-new-tokens 8192 \
  --grpo-prompts-per-step 128 --grpo-group-size 16 --grpo-iterations 1 --grpo-kl-beta 0 \
  --grpo-clamp-eps-lower 0.2 --grpo-clamp-eps-upper 0.2 \
  --rl-inference-logprobs-is-correction --rl-importance-sampling-truncation-coef 2 \
  --train-iters 100 --lr 1e-6 --lr-decay-style constant \
  --eval-interval 20 --rl-prompts-per-eval 256 --rl-eval-temperature 0.6 --save-interval 20 \
  "$@"
