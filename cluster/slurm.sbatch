#!/usr/bin/env bash
# A batch job with one rank for each Slurm task. From a shell in which `tp-runtime` and `mpirun` are on the PATH:
#   sbatch cluster/slurm.sbatch MODEL --input IN.jsonl --output OUT.jsonl [--adapter NAME=PATH ...]
# MPI cannot replace a rank. Slurm requeues the job if a node fails, and the job then does only the unfinished lines.
#SBATCH --job-name=tp-runtime
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Every rank sees all of its node's GPUs and takes one. Rank 0 is also the driver, so it needs more than one core.
exec mpirun -n "$SLURM_NTASKS" --bind-to none tp-runtime batch "$@" --launcher mpi
