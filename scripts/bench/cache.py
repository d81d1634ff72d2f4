"""Time and memory as a dataset of two cameras grows: `cache.py VIDEO`. Linux only.

Every episode shows VIDEO on both cameras, in H.264 packets that differ, so that each is decoded and cached.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vqtrain.video_writer import VideoWriter

CAMERAS, N_JOINTS = ("observation.images.top", "observation.images.wrist"), 6
FLAGS = ["--steps=220", "--policy.n_vqvae_training_steps=20", "--log_freq=10", "--batch_size=32", "--eval_steps=0"]
FLAGS += ["--policy.vision_backbone=foreground"]  # The default encoder reads few frames in a step, and this one many.
# A title, the episodes, the cache's limit in gigabytes, and whether the cache is kept from the run before.
CASES = [
    ("50 episodes, compressed", 50, 0, False),
    ("50 episodes", 50, 20, False),
    ("the same again", 50, 20, True),
    ("50 more", 100, 20, True),
    ("ten more", 110, 20, True),
    ("500 episodes", 500, 20, False),
    ("the same again", 500, 20, True),
]


def add_episodes(root: Path, video: bytes, n_rows: int, fps: float, n_episodes: int) -> None:
    for folder in ("meta", "data", *(f"videos/{camera}" for camera in CAMERAS)):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "meta/info.json").write_text(json.dumps({"fps": fps}))
    for episode in range(len(list(root.glob("data/*"))), n_episodes):
        joints = np.random.default_rng(episode).normal(size=(n_rows + 1, N_JOINTS)).cumsum(axis=0)
        table = pa.table({"observation.state": list(joints[:-1]), "action": list(joints[1:])})
        pq.write_table(table, root / f"data/episode_{episode:06d}.parquet")
        for place, camera in enumerate(CAMERAS):
            # The word is in the encoder's remark, which no decoder reads.
            own = video.replace(b"Copyleft", f"{episode:07d}{place}".encode())
            (root / f"videos/{camera}/episode_{episode:06d}.mp4").write_bytes(own)


def measure(folder: Path, run: Path, n_episodes: int, limit: int) -> str:
    """Memory is the peak of what is not mapped from a file."""
    data = [f"--dataset.root={folder}/data", f"--dataset.episodes={list(range(n_episodes))}"]
    command = [sys.executable, "-m", "vqtrain", *FLAGS, *data, f"--output_dir={run}"]
    env = os.environ | {"VQTRAIN_CACHE": str(folder / "cache"), "VQTRAIN_CACHE_GB": str(limit)}
    began, waited, peak = time.monotonic(), 0.0, 0
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, 1024 * int(found[1]))
            waited = waited if (run / "metrics.jsonl").exists() else time.monotonic() - began
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed.")
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    step = statistics.median(line["step_seconds"] for line in lines if line["phase"] == "transformer")
    size = sum(path.stat().st_size for path in folder.glob("cache/frames/*"))
    return f"{waited:.0f} | {1000 * step:.0f} | {peak / 1e6:,.0f} | {size / 1e9:.1f}"


def main(path: Path) -> None:
    with av.open(path) as container:
        n_rows, fps = container.streams.video[0].frames, float(container.streams.video[0].average_rate)
        writer = VideoWriter(fps, quality=18)
        for frame in container.decode(video=0):
            writer.add(frame.to_ndarray(format="rgb24"))
    video = writer.finish()
    print("| Run | To step 1, s | Step, ms | Memory, MB | Cache, GB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, (title, n_episodes, limit, is_warm) in enumerate(CASES):
            if not is_warm:
                shutil.rmtree(folder / "cache", ignore_errors=True)
            add_episodes(folder / "data", video, n_rows, fps, n_episodes)
            print(f"| {title} | {measure(folder, folder / f'run{number}', n_episodes, limit)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
