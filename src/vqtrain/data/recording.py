"""What a reader makes of one dataset, whatever its format."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Vector
from vqtrain.data.frames.frame_file import FrameFile

Columns = dict[str, NDArray[np.float32]]
"""One episode's numbers by feature key, each (rows, width)."""


@dataclass
class Recording:
    """Features have the dataset's own names, and episodes the numbers that the user's flags give them."""

    name: str
    fps: float
    states: list[Vector]
    actions: list[Vector]
    cameras: dict[str, list[FrameFile]]
    episodes: dict[int, Columns]
    sentences: dict[int, list[str]]  # each row's task; empty text where the dataset does not say
    held_out: list[int] = field(default_factory=list)  # the episodes that the dataset itself keeps for validation
