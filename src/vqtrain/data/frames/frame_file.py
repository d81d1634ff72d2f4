"""A file of frames, and which frame belongs to each timestep of each episode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Size

LONGEST_SIDE = 8192

Pixels = NDArray[Any]
"""One frame, (H, W, channels)."""
Decoded = Iterator[tuple[int, Callable[[], Pixels]]]


@dataclass
class FrameFile(ABC):
    path: Path
    size: Size
    digest: str
    frames: dict[int, NDArray[np.int64]]  # per episode, the frame that each timestep shows
    # Whether `read` gives distances, in the dataset's units, rather than colours.
    is_depth: bool = field(default=False, kw_only=True)
    # Per episode, the timesteps whose frames the recorder lost. They use the nearest frame.
    missing: dict[int, NDArray[np.int64]] = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def content(self, episode: int) -> str:
        """A digest of one episode's stored frames. It stays the same when other episodes are added to the file."""

    @abstractmethod
    def read(self, wanted: NDArray[np.int64], n_threads: int, size: Size | None = None) -> Decoded:
        """Each wanted frame's number, with a function that gives its pixels or raises ValueError.

        Frames that cannot be decoded are left out. The functions may be called on any thread. A reader that can
        shrink a frame to `size` while it converts it does so.
        """

    def identity(self, episode: int) -> bytes:
        """Its part of the data's fingerprint. Checkpoints hold that, so it must never change."""
        return self.digest.encode() + self.frames[episode].tobytes()

    def first_frame(self) -> Pixels:
        """The first that can be decoded. Raises ValueError if none can."""
        failure = ValueError("it has no images")
        for _, pixels in self.read(np.unique(np.concatenate(list(self.frames.values()))), 1):
            try:
                return pixels()
            except ValueError as error:
                failure = error
        raise failure


def check_size(height: int, width: int) -> Size:
    if not (0 < height <= LONGEST_SIDE and 0 < width <= LONGEST_SIDE):
        raise ValueError(f"its frames are {height}x{width}, and the limit is {LONGEST_SIDE} pixels a side")
    return height, width
