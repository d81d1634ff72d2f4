"""The demo's demonstrations, written in LeRobot's layout."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vqtrain.config.commands import DatasetConfig
from vqtrain.demo.task import FPS, FRAME_SIDE, demonstrate
from vqtrain.errors import UsageError
from vqtrain.files import PARTIAL, cache_folder, flush, json_bytes, rename
from vqtrain.locks import lock_at
from vqtrain.video_writer import VideoWriter

_N_EPISODES = 100
# Far from the seeds that rollouts use.
_FIRST_SEED = 10**9
_CAMERA = "observation.image"
_TASK = "Reach the goal behind the obstacle."


def with_demo_written(config: DatasetConfig) -> DatasetConfig:
    """`config`, pointing at the demo's dataset in the cache if that is what it names."""
    if not config.is_demo:
        return config
    root = cache_folder() / "demo" / "detour-v1"
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        with lock_at(root.parent / ".lock").acquire(timeout=-1):
            if not root.exists():
                partial = root.with_suffix(PARTIAL)
                shutil.rmtree(partial, ignore_errors=True)
                _write(partial)
                for path in partial.rglob("*"):
                    flush(path)
                rename(partial, root)
    except OSError as error:
        raise UsageError(
            f"Cannot write the demo's data in {root}: {error}. Set VQTRAIN_CACHE to another folder."
        ) from error
    return dataclasses.replace(config, root=root)


def _write(root: Path) -> None:
    episodes = [demonstrate(_FIRST_SEED + number) for number in range(_N_EPISODES)]
    video = VideoWriter(FPS, quality=12)
    rows = []
    for number, episode in enumerate(episodes):
        for observation, action in episode:
            video.add(observation["pixels"])
            rows.append({"observation.state": observation["agent_pos"], "action": action, "episode_index": number})
    table = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), table)
    listed = [{"episode_index": n, "length": len(episode), "tasks": [_TASK]} for n, episode in enumerate(episodes)]
    features: dict[str, Any] = {key: {"shape": [2], "names": ["x", "y"]} for key in ("observation.state", "action")}
    features[_CAMERA] = {"dtype": "video", "shape": [FRAME_SIDE, FRAME_SIDE, 3]}
    paths = {"data_path": "data/file-000.parquet", "video_path": f"videos/{_CAMERA}/file-000.mp4"}
    files = {
        paths["data_path"]: table.getvalue().to_pybytes(),
        paths["video_path"]: video.finish(),
        "meta/episodes.jsonl": "\n".join(map(json.dumps, listed)).encode(),
        "meta/info.json": json_bytes({"fps": FPS, "features": features} | paths),
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
