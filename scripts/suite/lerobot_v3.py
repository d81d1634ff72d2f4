"""Copy a dataset of the suite to LeRobot's v3.0 layout, the only one that LeRobot 0.7 trains on. Videos are linked."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

VECTORS = ["observation.state", "observation.environment_state", "action"]
COUNTERS = ["frame_index", "episode_index", "index", "task_index"]
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
TASK = "the task"


def statistics_of(values: np.ndarray) -> dict[str, list]:
    found = {name: getattr(values, name)(axis=0).tolist() for name in ("min", "max", "mean", "std")}
    return found | {"count": [len(values)]}


def with_parent(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def convert(source: Path, target: Path) -> None:
    info = json.loads((source / "meta/info.json").read_text())
    fps = info["fps"]
    table = pd.concat(map(pd.read_parquet, sorted(source.glob("data/**/*.parquet"))), ignore_index=True)
    vectors = {key: np.stack(table[key]).astype(np.float32) for key in VECTORS if key in table}
    cameras = {key: feature for key, feature in info["features"].items() if feature["dtype"] == "video"}
    table = pd.DataFrame(
        {key: list(values) for key, values in vectors.items()} | {"episode_index": table.episode_index}
    )
    table["frame_index"] = table.groupby("episode_index").cumcount()
    table["timestamp"] = (table.frame_index / fps).astype(np.float32)
    table["index"] = table.index
    table["task_index"] = 0
    table.to_parquet(with_parent(target / DATA_PATH.format(chunk_index=0, file_index=0)), index=False)

    episodes = []
    for number, timesteps in table.groupby("episode_index"):
        episode = {"episode_index": number, "tasks": [TASK], "length": len(timesteps)}
        episode |= {"dataset_from_index": timesteps.index[0], "dataset_to_index": timesteps.index[-1] + 1}
        episode |= {f"{part}/{name}_index": 0 for part in ("data", "meta/episodes") for name in ("chunk", "file")}
        for key in cameras:
            video = source / info["video_path"].format(episode_chunk=0, video_key=key, episode_index=number)
            link = target / VIDEO_PATH.format(video_key=key, chunk_index=0, file_index=number)
            with_parent(link).symlink_to(video.absolute())
            place = {
                "chunk_index": 0,
                "file_index": number,
                "from_timestamp": 0.0,
                "to_timestamp": len(timesteps) / fps,
            }
            episode |= {f"videos/{key}/{name}": value for name, value in place.items()}
        episodes.append(episode)
    pd.DataFrame(episodes).to_parquet(with_parent(target / "meta/episodes/chunk-000/file-000.parquet"))
    pd.DataFrame({"task_index": [0]}, index=pd.Index([TASK], name="task")).to_parquet(target / "meta/tasks.parquet")

    features = {key: {"dtype": "float32", "shape": values.shape[1:], "names": None} for key, values in vectors.items()}
    features |= {key: {"dtype": "int64", "shape": [1], "names": None} for key in COUNTERS}
    features |= {"timestamp": {"dtype": "float32", "shape": [1], "names": None}} | cameras
    totals = {"total_episodes": len(episodes), "total_frames": len(table), "total_tasks": 1}
    layout = {"codebase_version": "v3.0", "data_path": DATA_PATH, "video_path": VIDEO_PATH}
    (target / "meta/info.json").write_text(json.dumps(layout | totals | {"fps": fps, "features": features}))
    # LeRobot replaces the images' mean and deviation with ImageNet's.
    pixels = statistics_of(np.array([np.zeros((3, 1, 1)), np.ones((3, 1, 1))]))
    stats = {key: statistics_of(values) for key, values in vectors.items()} | dict.fromkeys(cameras, pixels)
    (target / "meta/stats.json").write_text(json.dumps(stats))
