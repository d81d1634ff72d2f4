"""Which cameras a dataset really has, and the files that hold their images."""

import re
from typing import Any

from vqtrain.data.findings import as_flag
from vqtrain.data.frames import memo, video
from vqtrain.data.frames.depth import DepthCodes
from vqtrain.data.frames.frame_file import FrameFile
from vqtrain.data.readers import parquet
from vqtrain.data.readers.arrays.reader import frame_files
from vqtrain.data.readers.lerobot.tables import TableReader
from vqtrain.data.readers.lerobot.videos import VideoMatcher
from vqtrain.data.readers.numbers import number
from vqtrain.data.readers.selection import check_keys, is_named_depth

# Anything smaller with three axes is a matrix, such as a camera's pose.
_SMALLEST_SIDE = 8


class CameraFinder:
    def __init__(self, tables: TableReader, fps: float, n_workers: int) -> None:
        self.tables = tables
        self.fps = fps
        self.n_workers = n_workers
        self.source = tables.source
        self.metadata = tables.metadata
        self.findings = tables.findings
        self.all_videos = [file for file in self.source.files if file.lower().endswith(video.SUFFIXES)]
        self.columns = {name: kind for name, kind in tables.column_types.items() if parquet.nesting(kind) != 0}
        self.keys = [key for key in self.metadata.features if self._is_declared_camera(key)]
        self.videos = {key: self._videos_of(key) for key in self.keys}
        self._add_undeclared()

    def _is_declared_camera(self, key: str) -> bool:
        sides = sorted(side or 0 for side in self.metadata.shape(key))
        is_named = is_named_depth(key) or (len(sides) == 3 and re.search(r"image|cam|rgb|pixel", key))
        looks_like_one = is_named and len(sides) in (2, 3) and sides[-2] >= _SMALLEST_SIDE
        return str(self.metadata.features[key].get("dtype")).lower() in ("video", "image") or bool(looks_like_one)

    def _add_undeclared(self) -> None:
        claimed = {file for files in self.videos.values() for file in files}
        unclaimed = [file for file in self.all_videos if file.startswith("videos/") and file not in claimed]
        folders = sorted({part for file in unclaimed for part in file.split("/")[1:-1]})
        found = [key for key, kind in self.columns.items() if parquet.is_image_struct(kind)]
        found += [name for name in folders if not re.fullmatch(r"(chunk|episode|ep)?[_-]?\d+", name)]
        undeclared = [key for key in dict.fromkeys(found) if key not in self.keys]
        self.videos |= {key: self._videos_of(key) for key in undeclared}
        # A folder with an unusual name may hold renderings or depth, so it is used only if the user names it.
        usual = [key for key in undeclared if key.startswith("observation.image") or not self.keys]
        self.keys += usual
        if usual:
            self.findings.note(f"The metadata does not declare {', '.join(usual)}. The files exist, so they are used.")
        if others := [key for key in undeclared if key not in usual]:
            self.findings.note(
                "These cameras are not declared in the metadata, and are used only if you name them in "
                f"--dataset.camera_keys: {', '.join(others)}."
            )

    def _videos_of(self, key: str) -> list[str]:
        """The videos in a folder named after the camera or its name's last word, or in files named after it."""
        short = key.rpartition(".")[2]
        patterns = [rf"(^|/){re.escape(key)}/", rf"(/|\d[_.-]){re.escape(key)}([_.-](ep|file)[^/]*|[_.-]\d+)?\.\w+$"]
        if sum(other.rpartition(".")[2] == short for other in self.keys) == 1:
            patterns.append(rf"/{re.escape(short)}/")
        for pattern in patterns:
            if files := [file for file in self.all_videos if re.search(pattern, file)]:
                return self.metadata.current_files(files, "video_path", self.findings)
        return []

    def choose(self, asked: list[str] | None) -> list[str]:
        if asked is not None:
            encoded = [key for key, kind in self.columns.items() if parquet.nesting(kind) != 1]
            check_keys("camera_keys", asked, list(dict.fromkeys([*self.videos, *encoded])), self.source.name)
        keys = asked if asked is not None else [key for key in self.keys if not self._is_depth(key)]
        if asked is None and (depth := [key for key in self.keys if key not in keys]):
            self.findings.note(
                f"Depth maps are used only if you name them in --dataset.camera_keys: {', '.join(depth)}."
            )
        present = [key for key in keys if key in self.columns or self.videos.get(key)]
        if absent := [key for key in keys if key not in present]:
            what = f"{self.source.name} has no files for {', '.join(absent)}"
            if asked is None and present:
                self.findings.warn(f"{what}. Continuing with {', '.join(present)}.")
            else:
                self.findings.problem(
                    f"{what}. Download the videos (`git lfs pull`, in a clone), or continue without them: "
                    + as_flag("dataset.camera_keys", present)
                )
        return present

    def _details(self, key: str) -> dict[str, Any]:
        """What the metadata says about a camera's encoding, under any heading, and without the prefix `video.`."""
        parts = [part for part in self.metadata.features.get(key, {}).values() if isinstance(part, dict)]
        return {
            name.removeprefix("video."): value for part in parts for name, value in part.items() if value is not None
        }

    def _is_depth(self, key: str) -> bool:
        return self._details(key).get("is_depth_map") is True or is_named_depth(key)

    def _depth_codes(self, key: str) -> DepthCodes | None:
        details = self._details(key)
        nearest, farthest, shift = (number(details.get(name)) for name in ("depth_min", "depth_max", "shift"))
        shift = shift or 0 if details.get("use_log") else None
        if nearest is None or farthest is None or nearest >= farthest or (shift is not None and nearest + shift <= 0):
            self.findings.note(f"The metadata does not say what {key}'s numbers mean, so they are used unchanged.")
            return None
        return DepthCodes(nearest, farthest, shift, 1 if details.get("depth_unit") == "m" else 1000)

    def _videos(self, key: str) -> list[FrameFile]:
        files = VideoMatcher(self.tables, key, self.videos[key], self.fps).frame_files(self.n_workers)
        for file in files:
            offset = self.tables.choice.offset
            file.frames = {offset + episode: frames for episode, frames in file.frames.items()}
            file.missing = {offset + episode: timesteps for episode, timesteps in file.missing.items()}
            if self._is_depth(key) and file.index.is_deep:
                file.is_depth = True
                file.depth_codes = self._depth_codes(key)
        return list(files)

    def find(self, keys: list[str]) -> dict[str, list[FrameFile]]:
        """Each camera's files, whose episodes are numbered as the user numbers them."""
        self.findings.cameras = keys
        return {key: self._videos(key) if self.videos.get(key) else self._images(key) for key in keys}

    def _images(self, key: str) -> list[FrameFile]:
        if parquet.nesting(self.columns[key]) == 1:
            self.findings.note(
                f"{key} is stored as a flat array, so its declared shape is used. Check its images with `vqtrain "
                "check`."
            )
        self.tables.add_columns([key], tuple(size or 0 for size in self.metadata.shape(key)))
        episodes = {self.tables.choice.offset + index: episode for index, episode in self.tables.episodes.items()}
        files = frame_files(episodes, key, key, self._is_depth(key), self.findings)
        for file in files:
            file.digest = (
                f"{key}{self.metadata.shape(key)}{memo.digest(file.column.files() if file.column.files else [])}"
            )
        return list(files)
