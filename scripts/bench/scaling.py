"""How a step's time and a run's memory grow with ten times the frames, and what a second rank costs."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from commands import time_steps

from vqtrain.data.frames.decoding import count_cores

LOG_FREQ = 10


def print_scaling(pusht: Path, device: str, repeats: int) -> None:
    cores = count_cores()
    alone = [sys.executable, "-m", "vqtrain"]
    two_ranks = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
    two_ranks += ["--nproc_per_node=2", "-m", "vqtrain"]
    cases = {
        "21 episodes, 1 rank of 128": (cores, [*alone, f"--dataset.episodes={list(range(21))}"]),
        "206 episodes, 1 rank of 128": (cores, alone),
        "206 episodes, 2 ranks of 64": (max(1, cores // 2), [*two_ranks, "--batch_size=64"]),
        "206 episodes, 1 rank of 64, half the cores": (max(1, cores // 2), [*alone, "--batch_size=64"]),
    }
    flags = ["--config_path=pusht_cpu", f"--dataset.root={pusht}", "--policy.n_vqvae_training_steps=1"]
    flags += [f"--policy.device={device}", "--save_checkpoint=false", f"--log_freq={LOG_FREQ}"]
    if device != "cpu" and getattr(torch, device).device_count() < 2:
        del cases["206 episodes, 2 ranks of 64"]
    print("\n| Run | Step, ms | Peak memory, MB |\n|---|---|---|")
    for title, (threads, command) in cases.items():
        os.environ["OMP_NUM_THREADS"] = str(threads)
        runs = []
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as folder:
                runs.append(time_steps([*command, *flags, f"--output_dir={folder}"], 12))
        seconds = statistics.median(run.step_seconds(skip=4, log_freq=LOG_FREQ) for run in runs)
        print(f"| {title} | {1000 * seconds:.0f} | {statistics.median(run.peak_bytes for run in runs) / 1e6:.0f} |")
