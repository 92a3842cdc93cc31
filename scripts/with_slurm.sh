#!/usr/bin/env bash
# Run a command beside a private two-node SLURM cluster on loopback, which ends with the command:
#   scripts/with_slurm.sh bash
set -euo pipefail
PATH=$PATH:/usr/sbin
for program in munged mungekey slurmctld slurmd sbatch; do
  if ! command -v $program >/dev/null; then
    echo "error: no $program; install Debian's slurmctld, slurmd, slurm-client and munge" >&2
    exit 2
  fi
done

# Not under TMPDIR, which may be too long for a socket's path.
folder=$(mktemp -d /tmp/slurm.XXXXXX)
daemons=()
# Inherited settings could point the clients at another cluster, or at a job on it.
unset "${!SLURM_@}" "${!SBATCH_@}" "${!SRUN_@}" "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SINFO_@}"
export SLURM_CONF=$folder/slurm.conf

# Run a command until it succeeds, for at most 30 seconds.
await() {
  local deadline=$((SECONDS + 30))
  until "$@"; do
    ((SECONDS < deadline)) || return 1
    sleep 0.2
  done
}
both_nodes_idle() { [[ $(sinfo --noheader --format '%D %T' 2>/dev/null) == "2 idle" ]]; }
no_jobs() { [[ -z $(squeue --noheader 2>/dev/null) ]]; }

# The daemons get their own process groups, so that Ctrl-C leaves them alive to end the jobs.
start() {
  setsid "$@" </dev/null >>"$folder/daemons.log" 2>&1 &
  daemons=($! "${daemons[@]}")
}

stop() {
  local status=$? pid
  set +e
  trap '' INT TERM HUP
  if ((${#daemons[@]} > 1)); then
    scancel --quiet --partition main
    await no_jobs
  fi
  for pid in "${daemons[@]}"; do
    kill "$pid" 2>/dev/null
    wait "$pid"
  done
  ((status == 0)) || tail -n 30 "$folder/daemons.log" >&2
  rm -rf "$folder"
}
trap stop EXIT
trap 'exit 1' INT TERM HUP

read -r controller first second < <(python3 -c '
import socket
probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
print(*(probe.getsockname()[1] for probe in probes))')

mkdir "$folder"/{state,node1,node2}
cat >"$SLURM_CONF" <<CONF
ClusterName=loopback
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$controller
# Listen only on the address that this machine's name resolves to.
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
# cred_expire is also how long a requeued job waits.
AuthInfo=socket=$folder/munge.socket,cred_expire=5
StateSaveLocation=$folder/state
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdSpoolDir=$folder/%n
SlurmdPidFile=$folder/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=15
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
# The nodes claim the size of a GPU node, so that the batch scripts' requests fit. Nothing enforces those.
DefMemPerCPU=1024
SlurmdParameters=config_overrides
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=$first CPUs=64 RealMemory=524288
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=$second CPUs=64 RealMemory=524288
PartitionName=main Nodes=node[1-2] Default=YES
CONF

mungekey --create --keyfile "$folder/munge.key"
# --force accepts a socket that other users cannot reach.
start munged --foreground --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" \
  --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed"
await test -S "$folder/munge.socket"
start slurmctld -D
start slurmd -D -N node1
start slurmd -D -N node2
await both_nodes_idle || { echo "error: the cluster did not start" >&2; exit 1; }

"$@"
