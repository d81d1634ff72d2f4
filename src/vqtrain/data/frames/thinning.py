"""Which timesteps' images are kept. In a long, fast recording, neighbouring images are nearly the same."""

import numpy as np
from numpy.typing import NDArray

# The minimum number of images kept: per second, per episode, and in total.
_LOWEST_RATE = 7.4
_FEWEST_IN_AN_EPISODE = 50
_FEWEST_IN_ALL = 4000


def frame_stride(fps: float, lengths: list[int]) -> int:
    """1, or an even number: LeRobot makes every second frame a key frame, and then only those need decoding."""
    usual_length = float(np.median(np.repeat(lengths, lengths)))
    longest = min(fps / _LOWEST_RATE, usual_length / _FEWEST_IN_AN_EPISODE, sum(lengths) / _FEWEST_IN_ALL)
    return max(1, 2 * int(longest / 2))


def nearest_kept(n_timesteps: int, stride: int) -> NDArray[np.int64]:
    """For each timestep of an episode, the nearest whose image is kept. The last is always kept: it shows the goal."""
    kept = np.union1d(np.arange(0, n_timesteps, stride), [n_timesteps - 1])
    return kept[np.searchsorted((kept[1:] + kept[:-1]) / 2, np.arange(n_timesteps))]
