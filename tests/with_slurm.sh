#!/bin/sh
# Runs a command while a one-node Slurm listens on loopback, with all its state in a temporary folder.
# It needs root and Debian's slurm-wlm.
set -eu
dir=$(mktemp -d)
chmod 755 "$dir"
trap 'kill $(cat "$dir"/*.pid); sleep 2; rm -rf "$dir"' EXIT

mungekey --create --keyfile "$dir/munge.key"
munged --force --key-file "$dir/munge.key" --socket "$dir/munge.socket" \
    --pid-file "$dir/munge.pid" --log-file "$dir/munge.log" --seed-file "$dir/munge.seed"

host=$(hostname -s)
export SLURM_CONF="$dir/slurm.conf" EXJAX_TEST_SLURM=1
cat > "$SLURM_CONF" <<CONF
ClusterName=exjax
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$dir/munge.socket,cred_expire=10
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SchedulerParameters=sched_interval=2
NodeName=$host NodeAddr=127.0.0.1 CPUs=1
PartitionName=test Nodes=$host Default=YES State=UP
CONF
slurmctld
slurmd
timeout 60 sh -c 'until sinfo -ho %T | grep -q "^idle$"; do sleep 1; done'
"$@"
