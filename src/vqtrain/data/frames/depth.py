"""Depth maps: how LeRobot encodes them in videos, and the range that each camera's depths are scaled from."""

import contextlib
import math
from dataclasses import dataclass, replace

import numpy as np

from vqtrain.data.frames.frame_file import FrameFile, Pixels
from vqtrain.runtime.inputs import is_reading

_LARGEST_CODE = 4095
_EPISODES_SAMPLED = 8
_FRAMES_SAMPLED = 3


@dataclass(frozen=True)
class DepthCodes:
    """Twelve bits from `nearest` to `farthest`, in even steps of the depth or of log(depth + `shift`). In metres."""

    nearest: float
    farthest: float
    shift: float | None
    units_in_a_metre: int

    def depths(self, codes: Pixels) -> Pixels:
        shares = np.arange(_LARGEST_CODE + 1) / _LARGEST_CODE
        if self.shift is None:
            metres = self.nearest + shares * (self.farthest - self.nearest)
        else:
            ratio = (self.farthest + self.shift) / (self.nearest + self.shift)
            metres = (self.nearest + self.shift) * ratio**shares - self.shift
        metres[0] = 0  # Where the camera had no reading.
        depths: Pixels = (metres * self.units_in_a_metre).astype(np.float32).take(codes, mode="clip")
        return depths


def depth_range(frame_files: list[FrameFile]) -> tuple[float, float]:
    """The range of nearly all readings in a sample of images. Rounded outwards, so that new data rarely changes it."""
    episodes = [(file, episode) for file in frame_files for episode in file.frames]
    readings = [np.zeros(0)]
    for place in np.unique(np.linspace(0, len(episodes) - 1, _EPISODES_SAMPLED).astype(int)):
        file, episode = episodes[place]
        numbers = file.frames[episode]
        wanted = np.unique(numbers[np.linspace(0, len(numbers) - 1, _FRAMES_SAMPLED).astype(int)])
        for _, pixels in replace(file, frames=dict(enumerate(wanted[:, None]))).read(wanted, 1):
            with contextlib.suppress(ValueError):  # A damaged frame is reported when the cache is built.
                depths = pixels()[::2, ::2].ravel()
                readings.append(depths[is_reading(depths)])
    if not len(joined := np.concatenate(readings)):
        return 0.0, 1.0
    low, high = np.percentile(joined, [0.1, 99.9]).tolist()
    step = 2.0 ** math.floor(math.log2(max(high - low, high / 64) / 8))
    return math.floor(low / step) * step, (math.floor(high / step) + 1) * step
