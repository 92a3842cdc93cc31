#!/usr/bin/env bash
# Run a recipe, or any `megatron-rl train ...`, as a SLURM job that requeues itself until the run is finished:
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --time 4:00:00 launch/train.sbatch RECIPE [flags]
# RECIPE may be a config file, which ends in .yaml.
# docs/cluster.md describes MAX_ATTEMPTS, the CONTAINER_ variables, and those that give some nodes to vLLM servers.
# The CPUs and memory below suit a node of eight GPUs. Options on the sbatch line override them.
#SBATCH --job-name=megatron-rl
#SBATCH --cpus-per-task=8
#SBATCH --mem=448G
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

# preflight.sbatch sources this file, for the container and the rendezvous. Its job has one attempt.
[[ ${BASH_SOURCE[0]} == "$0" ]] && script=train.sbatch || script=preflight.sbatch
say() { echo "$script: $*"; }
refuse() { say "error: $*" >&2; exit 2; }

max_attempts=${MAX_ATTEMPTS:-3}
[[ $# -gt 0 && -n ${SLURM_JOB_ID:-} ]] || refuse "usage: sbatch [options] launch/train.sbatch RECIPE [flags]"
[[ $1 != *.yaml && $1 != *.yml ]] || set -- megatron-rl train --config "$@"
[[ $max_attempts =~ ^[1-9][0-9]*$ ]] || refuse "MAX_ATTEMPTS must be a number from 1, not '$max_attempts'"
if ((${SLURM_GPUS_ON_NODE:-0} > 1)) && [[ -z ${SLURM_NTASKS_PER_NODE:-}${SLURM_NTASKS:-} ]]; then
  refuse "each node would use one of its GPUs; give sbatch --ntasks-per-node $SLURM_GPUS_ON_NODE"
fi
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
generators=${GENERATOR_NODES:-0} references=${REFERENCE_NODES:-0}
for role in GENERATOR REFERENCE; do
  count=${role}_NODES command=${role}_COMMAND
  [[ ${!count:-0} =~ ^(0|[1-9][0-9]*)$ ]] || refuse "$count must be a number, not '${!count}'"
  case ${!count:-0}:${!command:+given} in
    0:given | [1-9]*:) refuse "set both $count and $command, or neither" ;;
  esac
done
trainers=$((${#nodes[@]} - generators - references))
if ((generators + references > 0)); then
  ((trainers > 0)) || refuse "the servers leave no node to train on; give sbatch more --nodes"
  [[ -n ${SLURM_NTASKS_PER_NODE:-} ]] || refuse "with nodes for servers, give sbatch --ntasks-per-node"
fi
job=$SLURM_JOB_ID
restarts=${SLURM_RESTART_COUNT:-0}

# The job's notes: the run's status, and for each attempt a line with the step that it began from.
mkdir -p "runs/.slurm/$job"
notes=$(realpath "runs/.slurm/$job")
export MEGATRON_RL_STATUS_FILE=$notes/status
((restarts > 0)) || rm -f "$notes"/{status,attempts} # a job's number can come round again
touch "$notes/attempts"

end() {
  rm -rf "$notes"
  say "$2"
  exit "$1"
}

read_status() {
  state='' step=''
  if [[ -s $MEGATRON_RL_STATUS_FILE ]]; then read -r state step <"$MEGATRON_RL_STATUS_FILE" || true; fi
  [[ $step =~ ^[0-9]+$ ]] || step=$(tail -n 1 "$notes/attempts")
  step=${step:-0}
}

give_up_if_stuck() {
  if (($(grep -cx "$step" "$notes/attempts") >= max_attempts)); then
    end 1 "giving up: $max_attempts attempts in a row saved no checkpoint after step $step (MAX_ATTEMPTS)"
  fi
}

# Through SLURM, because srun answers a SIGTERM of its own by killing the ranks.
stop_ranks() {
  say "asking the run to save and stop"
  local target=$job
  if ((generators + references > 0)); then # the step that is under way may still need the servers
    target=$(squeue --noheader --steps --jobs "$job" --format '%i %j' | sed -n 's/ train$//p') || true
  fi
  scancel --signal TERM "${target:-$job}" || true
}

# SLURM kills this script soon after its SIGTERM at the time limit, so the requeue cannot wait for the ranks.
on_sigterm() {
  case $(squeue --noheader --jobs "$job" --format '%T %r') in
    RUNNING*) stop_ranks ;;
    *TimeLimit) say "the time limit came before the run had stopped; requeueing" && scontrol requeue "$job" ;;
  esac || true
}

if [[ $script == train.sbatch ]]; then
  trap stop_ranks USR1
  trap on_sigterm TERM
fi

# An attempt is counted as it begins, since a lost node or a pre-emption may give no chance to count it later.
read_status
give_up_if_stuck
echo "$step" >>"$notes/attempts"
rm -f "$MEGATRON_RL_STATUS_FILE"

# A node's name in SLURM need not be a name on the network.
address_of() { scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'; }
MASTER_ADDR=$(address_of "${nodes[0]}")
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + (job + 1000 * restarts) % 10000))}
unset RANK LOCAL_RANK WORLD_SIZE

# Ranks get time to end by themselves, since killing them at the first exit would hide a refusal's status.
options=(--kill-on-bad-exit=0 "--wait=${SLURM_WAIT:-120}" --export=ALL)
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then options+=("--cpus-per-task=$SLURM_CPUS_PER_TASK"); fi
container=()
if [[ -n ${CONTAINER_IMAGE:-} ]]; then
  export HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
  mounts=$PWD:$PWD,$notes:$notes
  for cache in "$HF_HOME" ${HF_HUB_CACHE:+"$HF_HUB_CACHE"} ${HF_DATASETS_CACHE:+"$HF_DATASETS_CACHE"}; do
    mkdir -p "$cache"
    mounts+=,$cache:$cache
  done
  container=("--container-workdir=$PWD" "--container-mounts=$mounts${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}")
  options+=("--container-image=$CONTAINER_IMAGE" "${container[@]}")
  if ((generators + references > 0)) && [[ -z ${SERVER_IMAGE:-} ]]; then
    say "warning: the servers will run in CONTAINER_IMAGE; unless it has vLLM 0.32 or later, set SERVER_IMAGE" >&2
  fi
  container=("--container-image=${SERVER_IMAGE:-$CONTAINER_IMAGE}" "${container[@]}")
  set -- env "HF_HOME=$HF_HOME" "$@" # under Pyxis, an image's own variables win over exported ones
fi

# One server on each of some nodes, started again whenever it ends. They end with the job. Sets `urls`.
serve() {
  local role=$1 first=$2 count=$3 command=$4 index address port
  urls=()
  for ((index = first; index < first + count; index++)); do
    address=$(address_of "${nodes[index]}") port=$((MASTER_PORT + index))
    urls+=("http://$address:$port")
    say "$role at ${urls[-1]}, logging to slurm-$job-$role-$index.out"
    # The one task takes all of the job's CPUs there. Each PER_TASK variable would hold it to one rank's.
    env -u SLURM_CPUS_PER_TASK -u SRUN_CPUS_PER_TASK -u SLURM_TRES_PER_TASK -u MASTER_ADDR -u MASTER_PORT \
      srun --job-name="$role" --nodes=1 --ntasks=1 --ntasks-per-node=1 --nodelist="${nodes[index]}" --export=ALL \
      --output="slurm-$job-$role-$index.out" --open-mode=append ${container[@]+"${container[@]}"} \
      bash -c "while true; do $command --host $address --port $port; sleep 5; done" &
  done
}

if ((generators > 0)); then
  serve generator "$trainers" "$generators" "VLLM_SERVER_DEV_MODE=1 $GENERATOR_COMMAND"
  set -- "$@" --rl-generator vllm --rl-vllm-url "${urls[@]}"
fi
if ((references > 0)); then
  serve reference $((trainers + generators)) "$references" "$REFERENCE_COMMAND"
  set -- "$@" --rl-reference-url "${urls[@]}"
fi
if ((generators + references > 0)); then
  options+=(--job-name=train "--nodes=$trainers" "--ntasks=$((trainers * SLURM_NTASKS_PER_NODE))")
  options+=("--nodelist=$(IFS=, && echo "${nodes[*]:0:trainers}")")
fi

say "job $job, attempt $((restarts + 1)), on $SLURM_JOB_NODELIST"
# As one word, since srun reads a lone ":" as the start of another command.
srun "${options[@]}" bash -c "exec $(printf '%q ' "$@")" &
srun=$!
while kill -0 $srun 2>/dev/null; do wait $srun || true; done # a trapped signal interrupts wait
wait $srun && code=0 || code=$?
[[ $script == train.sbatch ]] || end "$code" "ended with status $code"

read_status
case $state:$code in
  finished:* | :0) end 0 "finished" ;;
  refused:* | *:2 | :126 | :127) end 2 "not requeued: the command was refused, for the reason above" ;;
esac

# A requeue would bring a cancelled job back to life. SLURM requeues a pre-empted one by itself.
job_state=$(squeue --noheader --jobs "$job" --format %T) || job_state=RUNNING
if [[ $job_state != RUNNING ]]; then
  say "SLURM is ending this attempt; the last checkpoint is of step $step"
  exit "$code"
fi

give_up_if_stuck
[[ $state == stopped ]] && outcome=stopped || outcome="failed with status $code"
say "the run $outcome; requeueing from step $step"
trap '' TERM
scontrol requeue "$job" || end 1 "SLURM refused the requeue; submit the same command again to continue"
