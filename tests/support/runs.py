"""Starting real runs, and reading what they leave."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

DEVICE = os.environ.get("VQTRAIN_TEST_DEVICE", "cpu")
PROJECT = Path(__file__).parents[2]
VQTRAIN = [sys.executable, "-m", "vqtrain"]

SMALL_MODEL = {
    "gpt_n_layer": 2,
    "gpt_n_head": 2,
    "gpt_input_dim": 12,
    "gpt_hidden_dim": 16,
    "gpt_output_dim": 10,
    "vqvae_n_layers": 2,
    "vqvae_n_embed": 5,
    "vqvae_embedding_dim": 6,
    "vqvae_enc_hidden_dim": 14,
    "spatial_softmax_num_keypoints": 4,
    "action_chunk_size": 4,
}


def tiny(root, output_dir, steps=8, device=DEVICE):
    """Flags for a run of a second, with dropout and every augmentation on."""
    flags = [f"--policy.{name}={value}" for name, value in SMALL_MODEL.items()]
    flags += [f"--dataset.root={root}", f"--output_dir={output_dir}", f"--steps={steps}", f"--policy.device={device}"]
    flags += ["--batch_size=4", "--log_freq=1", "--policy.dropout=0.1", "--dataset.image_transforms.enable=true"]
    return flags + ["--cudnn_deterministic=true"] * (device != "cpu")


def saved(run):
    return sorted(int(path.name) for path in Path(run, "checkpoints").glob("*") if path.name.isdecimal())


def weights(run, step=None):
    """All that a checkpoint holds: the policy, the raw weights and the optimizers."""
    folder = Path(run, "checkpoints", f"{step or saved(run)[-1]:06d}")
    return {f"{f.stem}:{k}": v for f in folder.rglob("*.safetensors") for k, v in load_file(f).items()}


def assert_same_weights(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def metrics(run, evaluations=False):
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in line.items() if k != "step_seconds"} for line in lines if ("loss" in line) != evaluations]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def finish(command, status=0, env=None, **options):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | (env or {}), capture_output=True, text=True, timeout=500, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def torchrun(n_ranks):
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={n_ranks}", *address]


@contextlib.contextmanager
def ranks(n_ranks, flags, program=VQTRAIN):
    """Real ranks without a launcher, so that a test can signal each and see each one's exit status."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": n_ranks,
        "LOCAL_WORLD_SIZE": n_ranks,
    }
    processes = []
    try:
        for rank in range(n_ranks):
            place = {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items() if n_ranks > 1}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            processes.append(subprocess.Popen([*map(str, program), *flags], env=os.environ | place, **pipes))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def outcomes(processes):
    printed = [process.communicate(timeout=300)[0] for process in processes]
    return [process.returncode for process in processes], "".join(printed)


def wait_until(condition, *processes):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)


def has_logged(run, step):
    path = Path(run, "metrics.jsonl")
    return lambda: path.exists() and f'"step": {step},' in path.read_text()
