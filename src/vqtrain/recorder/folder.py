"""A recording's folder. Each episode has files of its own, so a crash cannot damage the earlier ones."""

import contextlib
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from vqtrain.errors import UsageError
from vqtrain.files import PARTIAL, flush, json_bytes, read_json, rename, replace_file
from vqtrain.locks import lock_at
from vqtrain.recorder.layout import Layout

INFO = "meta/info.json"
POLICY_KEY = "vqtrain"
"""In info.json. It marks the dataset as a recording."""
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH = f"data/{_FILE}.parquet"
_VIDEO_PATH = "videos/{video_key}/" + _FILE + ".mp4"
_EPISODE_PATH = f"meta/episodes/{_FILE}.parquet"
_TASKS = "meta/tasks.parquet"
_STATS = "meta/stats.json"
_FILES_PER_CHUNK = 1000
# A feed that has not grown for this long was left by a crash.
_ABANDONED_SECONDS = 600

Statistics = dict[str, Any]
"""A feature's min, max, mean, std and count, as LeRobot stores them."""


class Finished(NamedTuple):
    """An episode that is ready to be added."""

    started: int  # in nanoseconds since 1970
    policy: str
    columns: dict[str, pa.Array]
    sentences: list[str]  # of each row
    videos: dict[str, IO[bytes]]
    statistics: dict[str, Statistics]


class Listed(NamedTuple):
    number: int | None  # None while it is running
    started: int
    policy: str
    length: int
    success: bool | None


def is_recording(root: Path) -> bool:
    return (root / INFO).is_file() and POLICY_KEY in read_json(root / INFO)


def _location(episode: int) -> dict[str, int]:
    return {"chunk_index": episode // _FILES_PER_CHUNK, "file_index": episode % _FILES_PER_CHUNK}


def _parquet(table: pa.Table) -> bytes:
    content = pa.BufferOutputStream()
    pq.write_table(table, content)
    return bytes(content.getvalue())


def _read_table(path: Path) -> pa.Table:
    try:
        return pq.ParquetFile(pa.py_buffer(path.read_bytes())).read(use_threads=False)
    except (FileNotFoundError, pa.ArrowException) as error:
        raise UsageError(f"{path} is missing or damaged. Restore it from a good copy.") from error


def _merged(old: Statistics | None, new: Statistics) -> Statistics:
    parts = [old, new] if old else [new]
    lows, highs, means, deviations = (np.array([p[name] for p in parts]) for name in ("min", "max", "mean", "std"))
    counts = [part["count"][0] for part in parts]
    mean = np.average(means, axis=0, weights=counts)
    variance = np.average(deviations**2 + (means - mean) ** 2, axis=0, weights=counts)
    merged = {"min": lows.min(axis=0), "max": highs.max(axis=0), "mean": mean, "std": np.sqrt(variance)}
    return {name: values.tolist() for name, values in merged.items()} | {"count": [sum(counts)]}


class RecordingFolder:
    """Several robots and processes may share one."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # For each running episode: its feed, and any outcome that it is given before it is saved.
        self.running = root / ".running"

    @classmethod
    def existing(cls, root: Path) -> "RecordingFolder":
        if not is_recording(root):
            raise UsageError(f"{root} is not a recording. Name the folder that a running policy was given as `record`.")
        return cls(root)

    def create(self, layout: Layout) -> None:
        """Or check that the folder is a recording with these columns."""
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": 0,
            "total_frames": 0,
            "total_tasks": 0,
            "chunks_size": _FILES_PER_CHUNK,
            "fps": layout.fps,
            "splits": {},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH,
            "features": layout.declared(),
            POLICY_KEY: layout.about_the_policy(),
        }
        has_files = any(path.is_file() and not path.name.startswith(".") for path in self.root.rglob("*"))
        if has_files and not is_recording(self.root):
            raise UsageError(f"{self.root} has other files in it. Record into a new folder, or an earlier recording.")
        self.running.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if not (self.root / INFO).exists():
                self._write(self.root / INFO, json_bytes(info))
        if any(self.info[key] != json.loads(json.dumps(info[key])) for key in ("fps", "features")):
            raise UsageError(f"{self.root} was recorded by a policy with other inputs or plans. Use a new folder.")

    @property
    def info(self) -> dict[str, Any]:
        return read_json(self.root / INFO)

    @property
    def n_episodes(self) -> int:
        return max(self.indices, default=-1) + 1

    @property
    def indices(self) -> list[int]:
        files = (self.root / "meta/episodes").glob("chunk-*/file-*.parquet")
        return sorted(int(file.parent.name[6:]) * _FILES_PER_CHUNK + int(file.stem[5:]) for file in files)

    def video_path(self, episode: int, key: str) -> Path:
        return self.root / _VIDEO_PATH.format(video_key=key, **_location(episode))

    def rows(self, episode: int) -> pa.Table:
        return _read_table(self.root / _DATA_PATH.format(**_location(episode)))

    def _entry_path(self, episode: int) -> Path:
        return self.root / _EPISODE_PATH.format(**_location(episode))

    def entry(self, episode: int) -> dict[str, Any]:
        """Its row in the table of episodes."""
        return dict(_read_table(self._entry_path(episode)).to_pylist()[0])

    def listed(self) -> list[Listed]:
        entries = map(self.entry, self.indices)
        return [Listed(e["episode_index"], e["started"], e["policy"], e["length"], e["success"]) for e in entries]

    def feed_path(self, started: int, policy: str) -> Path:
        return self.running / f".{started}.{policy}.feed"

    def feeds(self) -> dict[int, Path]:
        """By their episodes' starts. It includes those that were cut off by a crash."""
        return {int(path.name.split(".")[1]): path for path in self.running.glob(".*.feed")}

    def in_progress(self) -> list[Listed]:
        found = []
        for started, feed in self.feeds().items():
            with contextlib.suppress(FileNotFoundError):  # It was just saved.
                if time.time() - feed.stat().st_mtime < _ABANDONED_SECONDS:
                    length = feed.read_bytes().count(b"\n")
                    found.append(Listed(None, started, feed.name.split(".")[2], length, self._early_outcome(started)))
        return found

    def _early_outcome(self, started: int) -> bool | None:
        path = self._outcome_path(started)
        return read_json(path)["success"] if path.exists() else None

    def _outcome_path(self, started: int) -> Path:
        return self.running / f".{started}.outcome"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with lock_at(self.root / ".lock").acquire(timeout=60):
            yield

    def _write(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content)

    def set_outcome(self, started: int, success: bool | None) -> None:
        """Of the episode that started then, whether or not it is saved yet."""
        with self._locked():
            saved = [index for index in self.indices if self.entry(index)["started"] == started]
            if not saved:
                self._write(self._outcome_path(started), json_bytes({"success": success}))
            for episode in saved:
                self._write(self._entry_path(episode), self._entry_file(self.entry(episode), success))

    def _entry_file(self, entry: dict[str, Any], success: bool | None) -> bytes:
        table = pa.Table.from_pylist([{name: value for name, value in entry.items() if name != "success"}])
        return _parquet(table.append_column("success", pa.array([success], pa.bool_())))

    def add(self, episode: Finished) -> None:
        """All files are written under hidden names first, so a full disk leaves the dataset as it was."""
        with self._locked():
            files = self._files_for(episode)
            staged = {path: path.with_name(f".{path.name}{PARTIAL}") for path in files}
            try:
                for path, content in files.items():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with staged[path].open("wb") as file:
                        if isinstance(content, bytes):
                            file.write(content)
                        else:
                            content.seek(0)
                            shutil.copyfileobj(content, file)
                    flush(staged[path])
                for path, temporary in staged.items():
                    rename(temporary, path)
            finally:
                for temporary in staged.values():
                    temporary.unlink(missing_ok=True)
            self._outcome_path(episode.started).unlink(missing_ok=True)

    def _files_for(self, episode: Finished) -> dict[Path, bytes | IO[bytes]]:
        """In an order that keeps the dataset readable after each one."""
        index = self.n_episodes
        length = len(episode.sentences)
        first_row = self.entry(index - 1)["dataset_to_index"] if index else 0
        info = self.info
        known = _read_table(self.root / _TASKS)["task"].to_pylist() if (self.root / _TASKS).exists() else []
        tasks = {task: number for number, task in enumerate(dict.fromkeys([*known, *episode.sentences]))}
        counters = {
            "timestamp": np.arange(length, dtype=np.float32) / info["fps"],
            "frame_index": np.arange(length),
            "episode_index": np.full(length, index),
            "index": first_row + np.arange(length),
            "task_index": np.array([tasks[sentence] for sentence in episode.sentences]),
        }
        entry = {
            "episode_index": index,
            "tasks": list(dict.fromkeys(episode.sentences)),
            "length": length,
            "dataset_from_index": first_row,
            "dataset_to_index": first_row + length,
            "started": episode.started,
            "policy": episode.policy,
        }
        for prefix in ("data", "meta/episodes", *(f"videos/{key}" for key in episode.videos)):
            entry |= {f"{prefix}/{name}": number for name, number in _location(index).items()}
        for key in episode.videos:
            entry |= {f"videos/{key}/from_timestamp": 0.0, f"videos/{key}/to_timestamp": length / info["fps"]}
        statistics = read_json(self.root / _STATS) if index else {}
        info |= {"total_episodes": index + 1, "total_frames": first_row + length, "total_tasks": len(tasks)}
        info["splits"] = {"train": f"0:{index + 1}"}
        # LeRobot expects the sentences as the index of a pandas table.
        task_table = pd.DataFrame({"task_index": list(tasks.values())}, index=pd.Index(list(tasks), name="task"))
        return {
            self.root / _TASKS: task_table.to_parquet(),
            **{self.video_path(index, key): video for key, video in episode.videos.items()},
            self.root / _DATA_PATH.format(**_location(index)): _parquet(pa.table(episode.columns | counters)),
            self.root / _STATS: json_bytes({k: _merged(statistics.get(k), v) for k, v in episode.statistics.items()}),
            self._entry_path(index): self._entry_file(entry, self._early_outcome(episode.started)),
            self.root / INFO: json_bytes(info),
        }
