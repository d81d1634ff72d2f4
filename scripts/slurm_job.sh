#!/usr/bin/env bash
# A job that survives pre-emption and its time limit. Put the dataset and the run on a disk that all nodes share.
#   sbatch scripts/slurm_job.sh --dataset.root=my_dataset --output_dir=outputs/my_run
#SBATCH --job-name=vqtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun --nnodes="$SLURM_NNODES" --nproc_per_node=gpu \
  --rdzv_backend=c10d --rdzv_endpoint="$first_node:29500" --rdzv_id="$SLURM_JOB_ID" \
  -m vqtrain --resume=true "$@" &

# Near the time limit, stop the launchers with SIGTERM, which they pass to the ranks (SIGUSR1 would orphan them).
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait; scontrol requeue "$SLURM_JOB_ID"' USR1
wait $!
