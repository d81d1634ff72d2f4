"""Which rows' frames are kept. Neighbouring frames of a long, fast recording teach the same."""

import numpy as np
from numpy.typing import NDArray

# At least this many are kept: in a second, in an episode, and in all.
_LOWEST_RATE = 7.4
_FEWEST_IN_AN_EPISODE = 50
_FEWEST_IN_ALL = 4000


def frame_stride(fps: float, lengths: list[int]) -> int:
    """1, or an even number: LeRobot makes every second frame a key frame, and then only those need decoding."""
    usual_length = float(np.median(np.repeat(lengths, lengths)))
    return max(
        1, 2 * int(min(fps / _LOWEST_RATE, usual_length / _FEWEST_IN_AN_EPISODE, sum(lengths) / _FEWEST_IN_ALL) / 2)
    )


def shown_rows(n_rows: int, stride: int) -> NDArray[np.int64]:
    """For each row of an episode, the nearest one whose frame is kept. The last always is, since it shows the goal."""
    kept = np.union1d(np.arange(0, n_rows, stride), [n_rows - 1])
    return kept[np.searchsorted((kept[1:] + kept[:-1]) / 2, np.arange(n_rows))]
