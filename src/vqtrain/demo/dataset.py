"""The demo's demonstrations, written as a LeRobot v3.0 dataset."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from vqtrain.config.commands import DatasetConfig
from vqtrain.demo.task import FPS, FRAME_SIDE, demonstrate
from vqtrain.errors import UsageError
from vqtrain.files import PARTIAL, cache_folder, flush, json_bytes
from vqtrain.video_writer import VideoWriter

_N_EPISODES = 100
# Far from the seeds that rollouts use.
_FIRST_SEED = 10**9
_CAMERA = "observation.image"
_TASK = "Reach the goal behind the obstacle."
_FIRST_FILE = "chunk-000/file-000"


def with_demo_written(config: DatasetConfig) -> DatasetConfig:
    """`config`, pointing at the demo's dataset in the cache if that is what it names."""
    if not config.is_demo:
        return config
    root = cache_folder() / "demo" / "detour-v1"
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(root.parent / ".lock"):
            if not root.exists():
                aside = root.with_suffix(PARTIAL)
                shutil.rmtree(aside, ignore_errors=True)
                _write(aside)
                for path in aside.rglob("*"):
                    flush(path)
                aside.rename(root)
    except OSError as error:
        raise UsageError(
            f"Cannot write the demo's data in {root}: {error}. Set VQTRAIN_CACHE to another folder."
        ) from error
    return dataclasses.replace(config, root=root)


def _write(root: Path) -> None:
    episodes = [demonstrate(_FIRST_SEED + number) for number in range(_N_EPISODES)]
    steps = [step for episode in episodes for step in episode]
    lengths = np.array([len(episode) for episode in episodes])
    frame_index = np.concatenate([np.arange(length) for length in lengths])
    columns = {
        "observation.state": np.stack([observation["agent_pos"] for observation, _ in steps]),
        "action": np.stack([action for _, action in steps]),
        "timestamp": (frame_index / FPS).astype(np.float32),
        "frame_index": frame_index,
        "episode_index": np.repeat(np.arange(_N_EPISODES), lengths),
        "index": np.arange(len(steps)),
        "task_index": np.zeros(len(steps), np.int64),
    }
    frames = np.stack([observation["pixels"] for observation, _ in steps])
    video = VideoWriter(FPS, quality=12)
    for frame in frames:
        video.add(frame)
    statistics = {key: _statistics(values.reshape(len(steps), -1)) for key, values in columns.items()}
    statistics[_CAMERA] = _statistics(frames[::25].reshape(-1, 3, 1, 1) / 255)
    # LeRobot reads the tasks with pandas, and expects their text as the index.
    text = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    as_index = {"index_columns": ["task"], "columns": [text], "column_indexes": []}
    files = {
        f"data/{_FIRST_FILE}.parquet": pa.table({key: list(v) if v.ndim > 1 else v for key, v in columns.items()}),
        f"videos/{_CAMERA}/{_FIRST_FILE}.mp4": video.finish(),
        f"meta/episodes/{_FIRST_FILE}.parquet": _episode_table(lengths),
        "meta/tasks.parquet": pa.table({"task_index": [0], "task": [_TASK]}, metadata={"pandas": json.dumps(as_index)}),
        "meta/stats.json": json_bytes(statistics),
        "meta/info.json": json_bytes(_info(columns)),
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with (root / name).open("wb") as file:
            file.write(content) if isinstance(content, bytes) else pq.write_table(content, file)


def _statistics(values: np.ndarray) -> dict[str, Any]:
    return {name: getattr(values, name)(axis=0).tolist() for name in ("min", "max", "mean", "std")} | {
        "count": [len(values)]
    }


def _episode_table(lengths: np.ndarray) -> pa.Table:
    ends = lengths.cumsum()
    places = [f"{part}/{n}_index" for part in ("data", f"videos/{_CAMERA}", "meta/episodes") for n in ("chunk", "file")]
    return pa.table(
        {
            "episode_index": np.arange(len(lengths)),
            "tasks": [[_TASK]] * len(lengths),
            "length": lengths,
            "dataset_from_index": ends - lengths,
            "dataset_to_index": ends,
            f"videos/{_CAMERA}/from_timestamp": (ends - lengths) / FPS,
            f"videos/{_CAMERA}/to_timestamp": ends / FPS,
        }
        | dict.fromkeys(places, np.zeros_like(lengths))
    )


def _info(columns: dict[str, np.ndarray]) -> dict[str, Any]:
    features: dict[str, Any] = {
        key: {"dtype": str(values.dtype), "shape": [values[0].size], "names": ["x", "y"] if values.ndim > 1 else None}
        for key, values in columns.items()
    }
    features[_CAMERA] = {
        "dtype": "video",
        "shape": [FRAME_SIDE, FRAME_SIDE, 3],
        "names": ["height", "width", "channels"],
        "info": {"video.fps": FPS, "video.codec": "h264", "video.pix_fmt": "yuv420p"},
    }
    return {
        "codebase_version": "v3.0",
        "robot_type": "point",
        "fps": FPS,
        "total_episodes": _N_EPISODES,
        "total_frames": len(columns["index"]),
        "total_tasks": 1,
        "chunks_size": 1000,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "splits": {"train": f"0:{_N_EPISODES}"},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": features,
    }
