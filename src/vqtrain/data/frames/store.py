"""A dataset's images, by camera and timestep. Nothing outside this package knows how they are stored."""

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
from vqtrain.data.frames.thinning import nearest_kept


class _CachedCamera:
    def __init__(self, camera: Camera, keys: list[int], packs: dict[int, Pack]) -> None:
        self.size = camera.resized
        self.packs = list(dict.fromkeys(packs[key] for key in keys))
        entries = [packs[key].episodes[key] for key in keys]
        self.entries = np.concatenate(entries)
        self.owners = np.repeat([self.packs.index(packs[key]) for key in keys], list(map(len, entries)))

    def take(self, timesteps: NDArray[np.int64]) -> Frames:
        entries = self.entries[timesteps.ravel()]
        owners = self.owners[timesteps.ravel()]
        if len(self.packs) == 1:
            frames = self.packs[0].take(entries, self.size)
        else:
            frames = np.empty((timesteps.size, *self.size, 3), np.uint8)
            for owner in np.unique(owners):
                frames[owners == owner] = self.packs[owner].take(entries[owners == owner], self.size)
        return frames.reshape(*timesteps.shape, *self.size, 3)


class FrameStore:
    """With a `stride`, a timestep between two kept images uses the nearer one."""

    def __init__(
        self, cameras: list[Camera], files: list[list[FrameFile]], episodes: dict[int, range], stride: int = 1
    ) -> None:
        self._episodes = episodes
        self._files = files
        self.stride = stride
        shown = {episode: nearest_kept(len(timesteps), stride) for episode, timesteps in episodes.items()}
        # Per timestep, whether its own image is kept.
        self.is_kept = np.concatenate([nearest == np.arange(len(nearest)) for nearest in shown.values()])

        def as_read(camera: Camera, file: FrameFile) -> FrameFile:
            frames = {episode: numbers[shown[episode]] for episode, numbers in file.frames.items()}
            # A policy without a range of depths was trained on their top eight bits.
            return replace(file, frames=frames, is_depth=file.is_depth and bool(camera.depth_range))

        self._footage = [
            Footage(camera, [as_read(camera, file) for file in camera_files])
            for camera, camera_files in zip(cameras, files, strict=True)
        ]
        self._cached: list[_CachedCamera] = []

    @property
    def digest(self) -> str:
        """A digest of all the images before resizing. It does not depend on where their files are."""
        holders = ({episode: file for file in files for episode in file.frames} for files in self._files)
        parts = (b"".join(file_of[e].identity(e) for e in self._episodes) for file_of in holders)
        return "".join(hashlib.sha256(part).hexdigest() for part in parts)

    @property
    def n_bytes(self) -> int:
        """The size in the cache. Before the store is open, the uncompressed size."""
        if self.is_open:
            return sum(int(camera.entries["length"][self.is_kept].sum()) for camera in self._cached)
        return sum(footage.n_bytes(list(self._episodes)) for footage in self._footage)

    @property
    def is_open(self) -> bool:
        return len(self._cached) == len(self._footage)

    def open(self, n_threads: int, findings: Findings) -> None:
        """Decode what is not cached yet. A damaged image is added to the findings, and the store stays closed."""
        if (cache := FrameCache(self._footage, n_threads, findings)).fill():
            self._cached = [
                _CachedCamera(footage.camera, [footage.keys[episode] for episode in self._episodes], cache.packs)
                for footage in self._footage
            ]

    def take(self, timesteps: NDArray[np.int64]) -> list[Frames]:
        """Each camera's resized images at `timesteps` (...), as (..., H, W, 3)."""
        return [camera.take(np.asarray(timesteps)) for camera in self._cached]

    def summary(self, camera: int, episode: int, topic: str, summarize: Callable[..., memo.Facts]) -> memo.Facts:
        """`summarize(read, timesteps, is_kept)` of one episode, computed once. `read` gives images by timestep."""
        timesteps = np.array(self._episodes[episode])
        read = self._cached[camera].take
        key = f"{topic} {self._footage[camera].keys[episode]}"
        return memo.remembered(key, [], lambda: summarize(read, timesteps, self.is_kept[timesteps]))
