"""What `vqtrain serve` adds to a plan, and its memory over many requests, on Linux: `serve.py [N_REQUESTS [HEIGHT]]`.

The policy is the default model, untrained, with six joints and two cameras of 480x640, or of that shape and HEIGHT.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from websockets.sync.client import connect

from vqtrain.config.features import Camera, Features, Vector
from vqtrain.config.policy import PolicyConfig
from vqtrain.control import wire
from vqtrain.policy.model import VQBeT
from vqtrain.policy.status_table import StatusTable
from vqtrain.policy_io.native import SavedPolicy, write_policy


def write_untrained(folder: Path, size: tuple[int, int], memory_steps: int = 0) -> dict[str, np.ndarray]:
    """Returns an observation for it."""
    config = PolicyConfig(n_obs_steps=1, action_chunk_size=24, memory_steps=memory_steps, memory_stride=12)
    mounts = {"front": "fixed", "wrist": "moving"}
    cameras = [replace(Camera.sized_for(key, size, config), mount=mount) for key, mount in mounts.items()]
    features = Features([Vector.unnamed("state", 6)], cameras, [Vector.unnamed("action", 6)], list(range(6)), 30)
    model = VQBeT(config, features)
    model.status_table = StatusTable(2048, 6 + 3 * config.spatial_softmax_num_keypoints * len(cameras))
    write_policy(folder, SavedPolicy(config, features, model.state_dict()))
    frames = np.random.default_rng(0).integers(256, size=(2, *size, 3), dtype=np.uint8)
    return {"state": np.zeros(6, np.float32), "front": frames[0], "wrist": frames[1]}


def megabytes(pid: int) -> int:
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1000


def main(n_requests: int = 1000, height: int = 480) -> None:
    with tempfile.TemporaryDirectory() as folder:
        observation, plans, overheads = write_untrained(Path(folder), (height, height * 4 // 3)), [], []
        command = [sys.executable, "-m", "vqtrain", "serve", f"--policy.path={folder}", "--port=0"]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        try:
            with connect(re.search(r"ws://[\d.:]+\d", server.stdout.readline())[0], proxy=None) as socket:
                socket.recv()
                for number in range(1, n_requests + 1):
                    began = time.perf_counter()
                    socket.send(wire.pack(observation))
                    plans.append(wire.unpack(socket.recv())["server_timing"]["infer_ms"])
                    overheads.append(1000 * (time.perf_counter() - began) - plans[-1])
                    if number in (100, 1000, 10_000, n_requests):
                        print(f"{megabytes(server.pid)} MB after {number:,} requests", flush=True)
        finally:
            server.terminate()
    print(f"a plan takes {statistics.median(plans):.1f} ms, and the round trip {statistics.median(overheads):.1f} more")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
