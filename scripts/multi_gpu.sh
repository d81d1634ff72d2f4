#!/usr/bin/env bash
# Train on every GPU of this machine. Run it again, with the same flags, to resume.
#   scripts/multi_gpu.sh --dataset.root=my_dataset --output_dir=outputs/my_run
set -euo pipefail

# The GPUs share each batch. CUDA_VISIBLE_DEVICES chooses among the GPUs.
exec torchrun --standalone --nproc_per_node=gpu -m vqtrain --resume=true "$@"
