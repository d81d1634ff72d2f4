"""A dataset's frames, by camera and row. Nothing outside this package knows how they are kept."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Camera
from vqtrain.data.findings import Findings
from vqtrain.data.frames import memo
from vqtrain.data.frames.cache import FrameCache
from vqtrain.data.frames.decoding import Footage
from vqtrain.data.frames.frame_file import FrameFile
from vqtrain.data.frames.pack import Frames, Pack
from vqtrain.data.frames.thinning import shown_rows


class _CachedCamera:
    def __init__(self, camera: Camera, keys: list[int], packs: dict[int, Pack]) -> None:
        self.size = camera.resized
        self.packs = list(dict.fromkeys(packs[key] for key in keys))
        entries = [packs[key].episodes[key] for key in keys]
        self.entries = np.concatenate(entries)
        self.owners = np.repeat([self.packs.index(packs[key]) for key in keys], list(map(len, entries)))

    def take(self, rows: NDArray[np.int64]) -> Frames:
        entries = self.entries[rows.ravel()]
        owners = self.owners[rows.ravel()]
        if len(self.packs) == 1:
            frames = self.packs[0].take(entries, self.size)
        else:
            frames = np.empty((rows.size, *self.size, 3), np.uint8)
            for owner in np.unique(owners):
                frames[owners == owner] = self.packs[owner].take(entries[owners == owner], self.size)
        return frames.reshape(*rows.shape, *self.size, 3)


class FrameStore:
    """With a `stride`, a row between two kept frames shows the nearer."""

    def __init__(
        self, cameras: list[Camera], files: list[list[FrameFile]], episodes: dict[int, range], stride: int = 1
    ) -> None:
        self._episodes = episodes
        self._files = files
        self.stride = stride
        shown = {episode: shown_rows(len(rows), stride) for episode, rows in episodes.items()}
        self.is_kept = np.concatenate([own == np.arange(len(own)) for own in shown.values()])  # by row

        def as_read(camera: Camera, file: FrameFile) -> FrameFile:
            frames = {episode: numbers[shown[episode]] for episode, numbers in file.frames.items()}
            # A policy without a range of depths was trained on their top eight bits.
            return replace(file, frames=frames, is_depth=file.is_depth and bool(camera.depth_range))

        self._footage = [
            Footage(camera, [as_read(camera, file) for file in own]) for camera, own in zip(cameras, files, strict=True)
        ]
        self._cached: list[_CachedCamera] = []

    @property
    def digest(self) -> str:
        """Of all the frames before resizing, wherever their files lie."""
        holders = ({episode: file for file in own for episode in file.frames} for own in self._files)
        parts = (b"".join(own[e].identity(e) for e in self._episodes) for own in holders)
        return "".join(hashlib.sha256(part).hexdigest() for part in parts)

    @property
    def n_bytes(self) -> int:
        """In the cache; until the store is open, as if uncompressed."""
        if self.is_open:
            return sum(int(camera.entries["length"][self.is_kept].sum()) for camera in self._cached)
        return sum(footage.n_bytes(list(self._episodes)) for footage in self._footage)

    @property
    def is_open(self) -> bool:
        return len(self._cached) == len(self._footage)

    def open(self, n_threads: int, findings: Findings) -> None:
        """Decode what is not cached yet. If a frame is damaged, that is a finding and the store stays shut."""
        if (cache := FrameCache(self._footage, n_threads, findings)).fill():
            self._cached = [
                _CachedCamera(footage.camera, [footage.keys[episode] for episode in self._episodes], cache.packs)
                for footage in self._footage
            ]

    def take(self, rows: NDArray[np.int64]) -> list[Frames]:
        """Each camera's resized frames at `rows` (...), as (..., H, W, 3)."""
        return [camera.take(np.asarray(rows)) for camera in self._cached]

    def summary(self, camera: int, episode: int, topic: str, sum_up: Callable[..., memo.Facts]) -> memo.Facts:
        """`sum_up(read, rows, is_kept)` of one episode, worked out once. `read` gives its frames at some rows."""
        rows = np.array(self._episodes[episode])
        read = self._cached[camera].take
        key = f"{topic} {self._footage[camera].keys[episode]}"
        return memo.remembered(key, [], lambda: sum_up(read, rows, self.is_kept[rows]))
