#!/usr/bin/env bash
# SFT on a few solved sums, and then GRPO from its export. Extra flags go to both, and override these.
set -euo pipefail
here=$(dirname "$0")
out=${OUT:-runs/pipeline}
python "$here/make_data.py"

megatron-rl train --rl-algorithm sft --rl-output-dir "$out/sft" \
  --hf-model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --langrl-env-config "$here/sft.yaml" \
  --grpo-prompts-per-step 8 --rl-epochs 1 --lr 1e-4 --lr-decay-style linear --seq-length 1024 "$@"

exports=("$out"/sft/hf/iter_*)
megatron-rl train --rl-algorithm grpo --rl-output-dir "$out/grpo" \
  --hf-model "${exports[${#exports[@]} - 1]}" --langrl-env-config "$here/rl.yaml" \
  --grpo-prompts-per-step 8 --grpo-group-size 8 --grpo-iterations 1 --grpo-kl-beta 0 \
  --rl-max-new-tokens 16 --seq-length 1024 --train-iters 16 --lr 1e-5 --lr-decay-style linear \
  --eval-interval 8 --rl-prompts-per-eval 64 "$@"
