#!/usr/bin/env bash
# gpt-oss-20b on two nodes of eight 80 GB GPUs, with experts over each node's 8 GPUs.
# Its MXFP4 experts are dequantised as they load, and exports are in bf16.
# What has run, on CPUs: a dry run of these flags at this size, and tiny random models of the family in training.
# Neither the released weights nor a GPU has.
# This is one rank's command, and extra flags override its own:
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 launch/train.sbatch examples/gpt-oss-20b.sh
set -euo pipefail
exec megatron-rl train \
  --hf-model openai/gpt-oss-20b --bf16 \
  --langrl-env-config "$(dirname "$0")/gsm8k/env.yaml" --rl-output-dir runs/gpt-oss-20b \
  --expert-model-parallel-size 8 --use-distributed-optimizer --moe-enable-routing-replay \
  --inference-max-seq-length 9216 --rl-max-new-tokens 8192 \
  --grpo-prompts-per-step 64 --grpo-group-size 16 --grpo-iterations 1 --grpo-kl-beta 0 \
  --grpo-clamp-eps-lower 0.2 --grpo-clamp-eps-upper 0.2 \
  --rl-inference-logprobs-is-correction --rl-importance-sampling-truncation-coef 2 \
  --train-iters 100 --lr 1e-6 --lr-decay-style constant \
  --eval-interval 20 --rl-prompts-per-eval 256 --rl-eval-temperature 1 --save-interval 20 \
  "$@"
