#!/usr/bin/env bash
# Train on every GPU of this machine. Run it again, with the same flags, to resume.
#   scripts/multi_gpu.sh --dataset.root=my_dataset --output_dir=outputs/my_run
set -euo pipefail

# --batch_size is per GPU. CUDA_VISIBLE_DEVICES chooses among the GPUs.
n_gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
exec accelerate launch --multi_gpu --num_processes="$n_gpus" --num_machines=1 --mixed_precision=bf16 \
  -m vqtrain --config_path=real_robot --resume=true "$@"
