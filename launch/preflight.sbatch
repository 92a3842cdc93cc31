#!/usr/bin/env bash
# Check a container and a layout before a long job. Give it that job's options, CONTAINER_ variables and flags:
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 launch/preflight.sbatch [--checks A,B] [layout and precision]
# docs/preflight.md describes the checks. One that is skipped fails the job.
#SBATCH --job-name=megatron-rl-preflight
#SBATCH --cpus-per-task=8
#SBATCH --mem=448G
#SBATCH --no-requeue
#SBATCH --time=30
set -euo pipefail

refuse() { echo "preflight.sbatch: error: $*" >&2; exit 2; }

[[ -n ${SLURM_JOB_ID:-} ]] || refuse "usage: sbatch [options] launch/preflight.sbatch [flags]"
for word in "$@"; do
  [[ $word != --allow-skips ]] || refuse "here a skipped check is a failure; name those that you need with --checks"
done
((${GENERATOR_NODES:-0} + ${REFERENCE_NODES:-0} == 0)) ||
  refuse "vLLM servers are not checked; unset GENERATOR_NODES and REFERENCE_NODES, and their commands"

# SLURM runs a copy of this file, and remembers where the original is.
original=$0
[[ $original == *preflight.sbatch ]] || original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
train=${original%%preflight.sbatch*}train.sbatch
[[ -f $train ]] || refuse "cannot find train.sbatch; keep it beside preflight.sbatch, in a folder that the nodes share"
# shellcheck source=/dev/null
source "$train" megatron-rl preflight "$@"
