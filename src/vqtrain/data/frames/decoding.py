"""Decoding and resizing a camera's episodes into a new pack."""

import functools
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import av
import numpy as np
import PIL
import torch
from xxhash import xxh3_64_intdigest

from vqtrain import console
from vqtrain.config.features import Camera
from vqtrain.data.findings import Findings
from vqtrain.data.frames.frame_file import FrameFile, Pixels
from vqtrain.data.frames.pack import PackWriter
from vqtrain.errors import UsageError, first_line
from vqtrain.files import PARTIAL
from vqtrain.pixels import resize
from vqtrain.runtime.inputs import as_levels

# Raise this when the same files would be cached differently.
_LAYOUT_VERSION = 3
_FRAMES_IN_FLIGHT = 16
_FRAMES_FOR_AN_ESTIMATE = 64


@dataclass
class Footage:
    """One camera's episodes, as they are stored in the dataset."""

    camera: Camera
    frame_files: list[FrameFile]

    @functools.cached_property
    def holders(self) -> dict[int, FrameFile]:
        return {episode: frame_file for frame_file in self.frame_files for episode in frame_file.frames}

    @functools.cached_property
    def keys(self) -> dict[int, int]:
        """By episode, a digest of everything that affects its pixels. Colours differ between decoder versions."""
        decoders = av.__version__, sorted(av.library_versions.items()), PIL.__version__
        how = _LAYOUT_VERSION, decoders, self.camera.resized, self.camera.depth_range
        return {e: xxh3_64_intdigest(repr((how, held.content(e))).encode()) for e, held in self.holders.items()}

    def n_bytes(self, episodes: list[int]) -> int:
        n_frames = sum(len(np.unique(self.holders[episode].frames[episode])) for episode in episodes)
        return n_frames * self.camera.resized[0] * self.camera.resized[1] * 3


class PackBuilder:
    """Readers decode one file each, in order, and share a pool that converts, resizes and writes."""

    def __init__(self, footage: Footage, episodes: list[int], n_workers: int) -> None:
        self.footage = footage
        self.n_workers = n_workers
        self.written = {e: np.zeros(len(footage.holders[e].frames[e]), bool) for e in episodes}
        self.frame_files = [
            replace(frame_file, frames=frames)
            for frame_file in footage.frame_files
            if (frames := {e: numbers for e, numbers in frame_file.frames.items() if e in self.written})
        ]
        self.reasons: dict[tuple[int, int], str] = {}
        self.n_done = 0
        self.n_timesteps = sum(map(len, self.written.values()))
        self.lock = threading.Lock()
        self.abandoned = threading.Event()

    def build(self, folder: Path, is_compressed: bool, findings: Findings) -> Path | None:
        """The pack of those episodes whose every frame could be decoded, if there are any."""
        partial = folder / f"{os.getpid()}{PARTIAL}"
        self.free_bytes = shutil.disk_usage(folder).free
        try:
            with (
                partial.open("wb") as file,
                console.progress(f"Caching {self.footage.camera.key}", self.n_timesteps) as self.update,
                ThreadPoolExecutor(self.n_workers) as self.resizers,
                ThreadPoolExecutor(self.n_workers) as readers,
            ):
                self.writer = PackWriter(file, is_compressed)
                try:
                    list(readers.map(self._read, self.frame_files))
                finally:
                    self.abandoned.set()
                self._report_gaps(findings)
                complete = {self.footage.keys[episode] for episode, written in self.written.items() if written.all()}
                return self.writer.finish(complete) if complete else None
        finally:
            partial.unlink(missing_ok=True)

    def _read(self, frame_file: FrameFile) -> None:
        places: dict[int, list[tuple[int, int]]] = {}
        for episode, numbers in frame_file.frames.items():
            for timestep, number in enumerate(numbers.tolist()):
                places.setdefault(number, []).append((episode, timestep))
        n_threads = max(1, self.n_workers // len(self.frame_files))
        frames = frame_file.read(np.array(sorted(places)), n_threads, self.footage.camera.resized)
        # With only one thread, store each image at once, while it is still in the processor's cache.
        if n_threads == 1:
            each: Callable[..., Iterator[None]] = map
            n_in_flight = 1
        else:
            each = self.resizers.map
            n_in_flight = _FRAMES_IN_FLIGHT
        while not self.abandoned.is_set() and (group := list(itertools.islice(frames, n_in_flight))):
            jobs = [(places[number], pixels, frame_file) for number, pixels in group]
            list(each(self._store, *zip(*jobs, strict=True)))

    def _store(self, places: list[tuple[int, int]], pixels: Callable[[], Pixels], frame_file: FrameFile) -> None:
        camera = self.footage.camera
        try:
            frame = torch.from_numpy(as_levels(pixels(), camera.depth_range))
            if frame.shape[:2] not in (frame_file.size, camera.resized):
                raise ValueError(f"the frame is {frame.shape[0]}x{frame.shape[1]}, unlike the others")
        except ValueError as error:
            self.reasons[places[0]] = first_line(error)
            return
        resized = resize(frame[None], camera.resized)[0].contiguous().numpy()
        self.writer.add(resized, [(self.footage.keys[episode], timestep) for episode, timestep in places])
        with self.lock:
            for episode, timestep in places:
                self.written[episode][timestep] = True
            self.n_done += len(places)
            self._check_free_space()
            self.update(self.n_done)

    def _check_free_space(self) -> None:
        """Estimate the final size early, because a full disk would also break other runs' checkpoints."""
        expected = self.writer.n_bytes / self.n_done * self.n_timesteps
        if self.n_done >= min(_FRAMES_FOR_AN_ESTIMATE, self.n_timesteps) and expected > self.free_bytes:
            raise UsageError(
                f"Even compressed, the frames of {self.footage.camera.key} need about "
                f"{console.size_in_words(expected)}, and the cache's disk has {console.size_in_words(self.free_bytes)} "
                "free. Lower --policy.image_size, choose less data with --dataset.camera_keys or --dataset.episodes, "
                "or set VQTRAIN_CACHE to a larger disk."
            )

    def _report_gaps(self, findings: Findings) -> None:
        for episode, written in self.written.items():
            if not written.all():
                row = int(written.argmin())
                path = self.footage.holders[episode].path
                reason = self.reasons.get((episode, row), "the frame cannot be decoded, because the file is damaged")
                place = f"{path}, episode {episode}, row {row}, column {self.footage.camera.key}"
                findings.problem(f"{place}: {reason}.", [episode])


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
