#!/usr/bin/env bash
# local_slurm.sh NODES COMMAND...: run the command against a real, throwaway Slurm cluster.
# Private network and PID namespaces keep the cluster on loopback, and end it with the command.
set -euo pipefail

if [[ -z ${LOCAL_SLURM:-} ]]; then
    LOCAL_SLURM=$(mktemp -d)
    export LOCAL_SLURM
    trap 'rm -rf "$LOCAL_SLURM"' EXIT
    setpriv --pdeathsig KILL unshare --net --pid --fork --kill-child --mount-proc bash "$0" "$@"
    exit
fi

dir=$LOCAL_SLURM nodes=$1
shift
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm's look-ups fail when 127.0.0.1 is the only address
printf '127.0.0.1 localhost %s %s\n::ffff:127.0.0.1 localhost\n' "$(hostname)" "$(hostname -s)" >"$dir/hosts"
mount --bind "$dir/hosts" /etc/hosts
chmod 755 "$dir"
mkdir "$dir/state"

export SLURM_CONF=$dir/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$dir/munge.sock,cred_expire=10
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd-%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName=n[1-$nodes] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-$((17000 + nodes))] CPUs=4
PartitionName=main Nodes=ALL Default=YES State=UP
CONF

mungekey --create --keyfile="$dir/munge.key"
munged --key-file="$dir/munge.key" --socket="$dir/munge.sock" --pid-file="$dir/munge.pid" \
    --log-file="$dir/munge.log" --seed-file="$dir/munge.seed"
slurmctld
for i in $(seq "$nodes"); do slurmd -N "n$i"; done

for _ in $(seq 300); do
    if [[ $(sinfo --noheader --format='%t %D') == "idle $nodes" ]]; then
        "$@"
        exit
    fi
    sleep 0.2
done
tail -n 20 "$dir"/*.log >&2
exit 1
