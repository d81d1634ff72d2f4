"""What a reader returns for one dataset, whatever its format."""

import enum
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Topic, Vector
from vqtrain.data.frames.frame_file import FrameFile

Columns = dict[str, NDArray[np.float32]]
"""One episode's numbers by feature key, each (timesteps, width)."""


class Role(enum.IntEnum):
    """What the data says about a timestep. Only the first two kinds are imitated."""

    DEMONSTRATION = 0
    CORRECTION = enum.auto()
    POLICY = enum.auto()
    FAILURE = enum.auto()
    DISCARDED = enum.auto()
    OTHER_RATE = enum.auto()
    NO_IMAGE = enum.auto()
    UNWRITTEN = enum.auto()


@dataclass
class Marks:
    """One episode's marks, per timestep."""

    roles: NDArray[np.int8]
    follows_a_gap: NDArray[np.bool_]


@dataclass
class Recording:
    """Features have the dataset's own names, and episodes the numbers that the user's flags give them."""

    name: str
    fps: float
    states: list[Vector]
    actions: list[Vector]
    cameras: dict[str, list[FrameFile]]
    episodes: dict[int, Columns]
    sentences: dict[int, list[str]]  # each timestep's task; empty text where the dataset does not say
    held_out: list[int] = field(default_factory=list)  # the dataset's own validation episodes
    marks: dict[int, Marks] = field(default_factory=dict)
    topics: dict[str, Topic] = field(default_factory=dict)  # by key, for ROS bags
    # The `state_keys` that would add the force and touch columns which are not used. Empty if there are none.
    keys_with_forces: list[str] = field(default_factory=list)
