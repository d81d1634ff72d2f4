"""A file of frames, and which of them each episode's rows show."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Size

LONGEST_SIDE = 8192

Pixels = NDArray[Any]
"""One frame, (H, W, channels)."""


@dataclass
class FrameFile(ABC):
    path: Path
    size: Size
    digest: str
    frames: dict[int, NDArray[np.int64]]  # per episode, the frame that each row shows

    @abstractmethod
    def read(self, wanted: NDArray[np.int64], n_threads: int) -> Iterator[tuple[int, Callable[[], Pixels]]]:
        """Each wanted frame's number, with a function that gives its pixels or raises ValueError.

        Frames that cannot be decoded are left out. The functions may be called on any thread.
        """


def check_size(height: int, width: int) -> Size:
    if not (0 < height <= LONGEST_SIDE and 0 < width <= LONGEST_SIDE):
        raise ValueError(f"its frames are {height}x{width}, and the limit is {LONGEST_SIDE} pixels a side")
    return height, width
