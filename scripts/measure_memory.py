"""Peak anonymous memory of a short run, cache build included, as the dataset grows. Linux only."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vqtrain.video_writer import VideoWriter

EPISODE_LENGTH, SIDE, JOINTS = 500, 48, 6


def write_dataset(root: Path, n_videos: int, episodes_per_video: int) -> None:
    writer, n_frames = VideoWriter(30), episodes_per_video * EPISODE_LENGTH
    for number in range(n_frames):
        writer.add(np.full((SIDE, SIDE, 3), number % 200 + 20, np.uint8))
    video = writer.finish()
    for folder in ("meta", "data", "videos/observation.image"):
        (root / folder).mkdir(parents=True)
    (root / "meta/info.json").write_text(json.dumps({"fps": 30}))
    for file in range(n_videos):
        values = np.random.default_rng(file).random(n_frames * JOINTS, np.float32)
        joints = pa.FixedSizeListArray.from_arrays(values, JOINTS)
        episodes = file * episodes_per_video + np.arange(n_frames) // EPISODE_LENGTH
        table = pa.table({"observation.state": joints, "action": joints, "episode_index": episodes})
        pq.write_table(table, root / f"data/file-{file:03d}.parquet")
        (root / f"videos/observation.image/file-{file:03d}.mp4").write_bytes(video)


def peak_megabytes(folder: Path) -> float:
    flags = [f"--dataset.root={folder}/data", f"--output_dir={folder}/run", "--steps=20", "--dataset.eval_split=0"]
    env, peak = os.environ | {"VQTRAIN_CACHE": f"{folder}/cache"}, 0
    with subprocess.Popen([sys.executable, "-m", "vqtrain", *flags], env=env, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(found[1]))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return peak * 1024 / 1e6


if __name__ == "__main__":
    for n_videos, episodes_per_video in ((5, 1), (500, 1), (5, 100)):
        with tempfile.TemporaryDirectory() as name:
            write_dataset(Path(name, "data"), n_videos, episodes_per_video)
            n_frames = n_videos * episodes_per_video * EPISODE_LENGTH
            print(f"{n_frames:>7,} frames in {n_videos:>3} videos: {peak_megabytes(Path(name)):.0f} MB", flush=True)
