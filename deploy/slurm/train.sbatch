#!/bin/bash
# Runs daemons and trainers as one job, with TLS and a token, and ends when the trainers have.
#
#   sbatch train.sbatch python train.py
#   PS_TASKS=4 sbatch --nodes=4 --ntasks=20 train.sbatch python train.py
#
# The first PS_TASKS tasks are daemons. The rest run the command, where `momentumd.connect()` needs no arguments.
#
#SBATCH --job-name=momentumd
#SBATCH --ntasks=6
#SBATCH --cpus-per-task=2
#SBATCH --time=04:00:00
set -euo pipefail

ps_tasks=${PS_TASKS:-2}
# Every node must see this folder. Name an earlier job's to go on from its state.
run_dir=${RUN_DIR:-$PWD/momentumd-$SLURM_JOB_ID}
# The tasks of a node count up from these. They follow the job's id, so that jobs can share a node.
port=${FIRST_PORT:-$((10000 + SLURM_JOB_ID % 75 * 256))}
metrics_port=${FIRST_METRICS_PORT:-$((port + 128))}

if (($# == 0 || SLURM_NTASKS <= ps_tasks)); then
    echo "usage: sbatch --ntasks=N train.sbatch COMMAND..., with N over PS_TASKS ($ps_tasks)" >&2
    exit 2
fi
jobs=ps=$ps_tasks,worker=$((SLURM_NTASKS - ps_tasks))
keys=$run_dir/keys

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
momentumd certs --out "$keys" "${nodes[@]/#/--host=}" >/dev/null

echo "status page: http://${nodes[0]}:$metrics_port/"
echo "for Prometheus: http://${nodes[0]}:$metrics_port/targets"
echo "export MOMENTUMD_TARGET=${nodes[0]}:$port MOMENTUMD_TLS_CA=${keys@Q}/ca.pem MOMENTUMD_TOKEN_FILE=${keys@Q}/token"

# If a task fails, Slurm sends the others SIGTERM, and the daemons save their state.
# Cyclic, so that the daemons are on different nodes. Some releases of srun do not inherit --cpus-per-task.
exec srun --label --kill-on-bad-exit --distribution=cyclic --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    momentumd launch --slurm "$jobs" --slurm-port "$port" --metrics-port "$metrics_port" \
    --state-dir "$run_dir/state" --exit-when-idle "${IDLE_SECONDS:-30}" \
    --tls-ca "$keys/ca.pem" --tls-cert "$keys/daemon.pem" --tls-key "$keys/daemon.key" \
    --token-file "$keys/token" --read-token-file "$keys/read-token" \
    -- "$@"
