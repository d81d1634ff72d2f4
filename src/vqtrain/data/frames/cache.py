"""Each camera's frames, decoded and resized once, and kept as one memory-mapped array."""

import contextlib
import functools
import hashlib
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from vqtrain import console
from vqtrain.config.features import Camera
from vqtrain.data.findings import Findings
from vqtrain.data.frames.frame_file import FrameFile, Pixels
from vqtrain.errors import UsageError, first_line
from vqtrain.files import PARTIAL, cache_folder, flush
from vqtrain.pixels import resize
from vqtrain.portable.inputs import as_bytes, as_rgb

# Raise this when the same files would be cached differently.
_LAYOUT_VERSION = 1
_FRAMES_IN_FLIGHT = 16


@dataclass
class FrameCache:
    """One camera's frames for the given episodes, in that order. The file's name is a digest of all that is in it."""

    camera: Camera
    frame_files: list[FrameFile]
    episodes: dict[int, range]  # each episode's rows

    @functools.cached_property
    def content(self) -> str:
        """A digest of the frames, before resizing, wherever their files lie."""
        digest = hashlib.sha256()
        holders = {episode: frame_file for frame_file in self.frame_files for episode in frame_file.frames}
        for episode in self.episodes:
            digest.update(holders[episode].digest.encode() + holders[episode].frames[episode].tobytes())
        return digest.hexdigest()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return sum(map(len, self.episodes.values())), *self.camera.resized, 3

    @property
    def n_bytes(self) -> int:
        return int(np.prod(self.shape))

    @property
    def path(self) -> Path:
        # With the decoder's version, since PyAV's releases differ in how they convert colours.
        (height, width), versions = self.camera.resized, f"v{_LAYOUT_VERSION}-av{av.__version__}"
        name = f"{self.content[:32]}-{height}x{width}-{versions}.rgb"
        return cache_folder() / "frames" / name

    def is_built(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.n_bytes


def open_caches(caches: list[FrameCache], n_workers: int, findings: Findings) -> list[NDArray[np.uint8]]:
    """Each cache's frames (rows, H, W, 3), built if need be. Nothing, if a frame could not be decoded."""
    n_problems = len(findings.problems)
    try:
        if not all(cache.is_built() for cache in caches):
            with _building():
                missing = list({cache.path: cache for cache in caches if not cache.is_built()}.values())
                _check_room(sum(cache.n_bytes for cache in missing))
                for cache in missing:
                    _Builder(cache, n_workers, findings).build()
        if len(findings.problems) > n_problems:
            return []
        return [np.asarray(np.memmap(cache.path, np.uint8, "r", shape=cache.shape)) for cache in caches]
    except OSError as error:
        raise UsageError(
            f"Cannot write the frame cache in {cache_folder()}: {error.strerror or error}. "
            "Make room there, or set VQTRAIN_CACHE to another folder."
        ) from error


@contextlib.contextmanager
def _building() -> Iterator[None]:
    """Hold the cache's lock. Any half-written file is then a dead process's, and is removed."""
    folder = cache_folder() / "frames"
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        console.say("Waiting for another process, which is building the frame cache.")
        lock.acquire()
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The worker threads already use every core.
    try:
        for leftover in folder.glob(f"*{PARTIAL}"):
            leftover.unlink()
        yield
    finally:
        torch.set_num_threads(n_threads)
        lock.release()


def _check_room(n_bytes: int) -> None:
    free = shutil.disk_usage(cache_folder()).free
    if n_bytes > free:
        raise UsageError(
            f"The frame cache needs {console.size_in_words(n_bytes)}, and {cache_folder()} has "
            f"{console.size_in_words(free)} free. Lower --policy.image_size, choose fewer with --dataset.camera_keys "
            "or --dataset.episodes, or set VQTRAIN_CACHE to a larger disk."
        )


class _Builder:
    """Readers decode one file each, in order, and share a pool that converts, resizes and writes."""

    def __init__(self, cache: FrameCache, n_workers: int, findings: Findings) -> None:
        self.cache, self.n_workers, self.findings = cache, n_workers, findings
        self.frame_files = [frame_file for frame_file in cache.frame_files if frame_file.frames]
        self.aside = cache.path.with_suffix(PARTIAL)
        self.written = np.zeros(cache.shape[0], bool)
        self.reasons: dict[int, str] = {}
        self.n_done = 0
        self.lock, self.abandoned = threading.Lock(), threading.Event()

    def build(self) -> None:
        try:
            with (
                # Not memory-mapped: on a full disk, a write raises where a mapping would crash.
                self.aside.open("wb") as self.file,
                console.progress(f"Caching {self.cache.camera.key}", len(self.written)) as self.update,
                ThreadPoolExecutor(self.n_workers) as self.resizers,
                ThreadPoolExecutor(self.n_workers) as readers,
            ):
                try:
                    list(readers.map(self._read, self.frame_files))
                finally:
                    self.abandoned.set()
            if self.written.all():
                flush(self.aside)
                self.aside.replace(self.cache.path)
        finally:
            self.aside.unlink(missing_ok=True)
        self._report_gaps()

    def _read(self, frame_file: FrameFile) -> None:
        numbers = np.concatenate(list(frame_file.frames.values()))
        rows = np.concatenate([self.cache.episodes[episode] for episode in frame_file.frames])
        order = np.argsort(numbers, kind="stable")
        numbers, rows = numbers[order], rows[order]
        frames = frame_file.read(numbers, max(1, self.n_workers // len(self.frame_files)))
        while not self.abandoned.is_set() and (group := list(itertools.islice(frames, _FRAMES_IN_FLIGHT))):
            jobs = [(rows[slice(*np.searchsorted(numbers, [n, n + 1]))], pixels, frame_file) for n, pixels in group]
            list(self.resizers.map(self._store, *zip(*jobs, strict=True)))

    def _store(self, rows: NDArray[np.int64], pixels: Callable[[], Pixels], frame_file: FrameFile) -> None:
        try:
            frame = torch.from_numpy(as_rgb(as_bytes(pixels())))
            if frame.shape[:2] != frame_file.size:
                raise ValueError(f"the frame is {frame.shape[0]}x{frame.shape[1]}, unlike the others")
        except ValueError as error:
            self.reasons[int(rows[0])] = first_line(error)
            return
        content = resize(frame[None], self.cache.camera.resized).contiguous().numpy().tobytes()
        with self.lock:
            for row in rows.tolist():
                self.file.seek(row * len(content))
                self.file.write(content)
            self.written[rows] = True
            self.n_done += len(rows)
            self.update(self.n_done)

    def _report_gaps(self) -> None:
        for frame_file in self.frame_files:
            for episode in frame_file.frames:
                rows = self.cache.episodes[episode]
                if len(gaps := np.flatnonzero(~self.written[rows.start : rows.stop])):
                    reason = self.reasons.get(rows[gaps[0]], "the frame cannot be decoded, as the file is damaged")
                    place = f"{frame_file.path}, episode {episode}, row {gaps[0]}, column {self.cache.camera.key}"
                    self.findings.problem(f"{place}: {reason}.", [episode])


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
