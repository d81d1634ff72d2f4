"""A dataset's frames, by camera and row. Nothing outside this package knows how they are kept."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Camera
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.frames.cache import FrameCache, open_caches
from vqtrain.data.frames.frame_file import FrameFile

_FRAMES_SAMPLED = 6
# In levels of 255.
_BLACK_BELOW, _FROZEN_BELOW = 10, 6


class FrameStore:
    def __init__(self, cameras: list[Camera], files: list[list[FrameFile]], episodes: dict[int, range]) -> None:
        self._caches = [FrameCache(camera, own, episodes) for camera, own in zip(cameras, files, strict=True)]
        self._arrays: list[NDArray[np.uint8]] = []

    @property
    def digest(self) -> str:
        return "".join(cache.content for cache in self._caches)

    @property
    def n_bytes(self) -> int:
        return sum(cache.n_bytes for cache in self._caches)

    @property
    def is_open(self) -> bool:
        return len(self._arrays) == len(self._caches)

    def open(self, n_threads: int, findings: Findings) -> None:
        """Decode what is not cached yet. If a frame is damaged, that is a finding and the store stays shut."""
        self._arrays = open_caches(self._caches, n_threads, findings)
        for cache, frames in zip(self._caches, self._arrays, strict=False):
            faults = {episode: _fault(frames, rows) for episode, rows in cache.episodes.items()}
            for fault in ("black", "frozen"):
                if episodes := [episode for episode in faults if faults[episode] == fault]:
                    findings.warn(f"{cache.camera.key} is {fault} in {name_episodes(episodes)}.", episodes)

    def take(self, rows: NDArray[np.int64]) -> list[NDArray[np.uint8]]:
        """Each camera's resized frames at `rows` (...), as (..., H, W, 3)."""
        return [frames.take(rows, axis=0) for frames in self._arrays]


def _fault(frames: NDArray[np.uint8], rows: range) -> str | None:
    sample = frames[np.linspace(rows[0], rows[-1], _FRAMES_SAMPLED).astype(int)]
    if np.count_nonzero(sample >= _BLACK_BELOW) < sample.size / 1000:
        return "black"
    return "frozen" if len(rows) > 1 and np.ptp(sample, axis=0).max() < _FROZEN_BELOW else None
