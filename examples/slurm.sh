#!/usr/bin/env bash
# sbatch examples/slurm.sh /shared/corpus.txt /shared/runs/first
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit, SLURM signals the ranks, which finish their step and save.
#SBATCH --signal=USR1@600
set -euo pipefail

# Each task is a rank. They meet on the first host, at a port that differs from job to job.
MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
# If the hosts' names resolve to loopback, name the network's interface:
# export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0

# Pre-emption sends SIGTERM to this shell as well as to the ranks. It must outlive their save.
trap : TERM USR1

# --resume starts the run if there is none, so a requeued job runs this same line, on any number of hosts.
# Some versions of srun do not inherit --cpus-per-task.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit \
    samestep train "$1" --preset gpt2 --out "$2" --resume

# A run that stopped and saved exits with 0, which SLURM would take for finished. scancel also sends SIGTERM.
if grep -q '"stopped_by": "SIG' "$2/summary.json"; then
    case "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" in
        CANCELLED | COMPLETING) ;;
        *) scontrol requeue "$SLURM_JOB_ID" ;;
    esac
fi
