"""What no command logs, measured in a process of its own: `probe.py NAME PATH DEVICE` prints one number."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

BATCH_SIZE, SECONDS, N_CHUNKS, CHUNK_SIZE = 64, 4, 40, 5


def samples_a_second(batches: Iterator[object]) -> float:
    next(batches)
    started, n_batches = time.perf_counter(), 0
    while time.perf_counter() - started < SECONDS:
        next(batches)
        n_batches += 1
    return n_batches * BATCH_SIZE / (time.perf_counter() - started)


def slowest_tick(act: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> float:
    """The slowest tick of each chunk, from a frame and a state to an action on the host; the median over chunks."""
    draws, ticks = np.random.default_rng(0), []
    for _ in range(N_CHUNKS * CHUNK_SIZE):
        frame, state = torch.tensor(draws.random((3, 96, 96), "f4")), torch.tensor(512 * draws.random(2, "f4"))
        started = time.perf_counter()
        act(frame, state).cpu()
        ticks.append(time.perf_counter() - started)
    return statistics.median(np.reshape(ticks, (N_CHUNKS, CHUNK_SIZE)).max(axis=1))


def lerobot_samples(root: Path, device: str) -> float:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    meta = LeRobotDataset("local/x", root, tolerance_s=1).meta
    steps = {"action": range(-4, 7)} | dict.fromkeys(["observation.state", *meta.camera_keys], range(-4, 1))
    times = {key: [step / meta.fps for step in wanted] for key, wanted in steps.items()}
    dataset = LeRobotDataset("local/x", root, delta_timestamps=times, tolerance_s=1, return_uint8=True)
    # LeRobot fails on cr5_v30's last rows, whose timestamps lie past the video's end.
    readable = torch.utils.data.Subset(dataset, range(len(dataset) - 30))
    loader = torch.utils.data.DataLoader(readable, BATCH_SIZE, shuffle=True, drop_last=True)
    return samples_a_second(itertools.chain.from_iterable(itertools.repeat(loader)))


def _our_data(root: Path):
    from vqtrain.config.commands import DatasetConfig, TrainConfig
    from vqtrain.config.policy import PolicyConfig
    from vqtrain.data.assembly import Request, load_dataset

    lerobots_window = PolicyConfig(n_obs_steps=5, n_action_pred_token=3, action_chunk_size=5, token_layout="per_input")
    config = TrainConfig(DatasetConfig(root), lerobots_window, batch_size=BATCH_SIZE)
    started = time.perf_counter()
    dataset = load_dataset(Request(config.dataset, config.policy, {}))
    return config, dataset, time.perf_counter() - started


def vqtrain_cache(root: Path, device: str) -> float:
    return _our_data(root)[2]


def vqtrain_samples(root: Path, device: str) -> float:
    from vqtrain.cli.main import keep_freed_memory
    from vqtrain.learning.batches import Batches
    from vqtrain.policy.model import VQBeT
    from vqtrain.training.launch import launched
    from vqtrain.training.plan import resolve

    config, dataset, _ = _our_data(root)
    keep_freed_memory()
    with launched(config) as launch:
        setup = resolve(config, None, None, dataset.holding_out([]), launch).setup
        batches = Batches(setup, VQBeT(setup.policy, setup.features), torch.device("cpu"), rank=0, n_ranks=1)
        return samples_a_second(batches.stream(range(1, 10**9), 0, observes=True))


def lerobot_tick(folder: Path, device: str) -> float:
    from lerobot.policies.factory import make_pre_post_processors
    from lerobot.policies.vqbet.modeling_vqbet import VQBeTPolicy

    policy = VQBeTPolicy.from_pretrained(folder).to(device)
    before, after = make_pre_post_processors(
        policy.config, pretrained_path=folder, preprocessor_overrides={"device_processor": {"device": device}}
    )
    with torch.inference_mode():
        return slowest_tick(
            lambda frame, state: after(
                policy.select_action(before({"observation.image": frame, "observation.state": state}))
            )
        )


def vqtrain_tick(folder: Path, device: str) -> float:
    from vqtrain import Policy

    policy = Policy.from_pretrained(folder, device)
    return slowest_tick(
        lambda frame, state: policy.select_action({"observation.image": frame, "observation.state": state})
    )


def matmul_flops(_: Path, device: str) -> float:
    """The best float32 rate of this device, under the trainer's settings."""
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    side = 2048 if device == "cpu" else 8192
    matrix, seconds = torch.randn(side, side, device=device), []
    for _repeat in range(8):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](Path(sys.argv[2]), sys.argv[3]))
