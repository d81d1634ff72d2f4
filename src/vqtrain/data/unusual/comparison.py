"""Which episodes an episode is compared with, and what counts as far from them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset

Numbers = NDArray[np.float64]

FEWEST_OTHERS = 5
_MOST_COMPARED = 200
# The median absolute deviation of a normal distribution, in its standard deviations.
_MAD = 0.6745


class Anomaly(NamedTuple):
    episode: int
    severity: float  # reported if above 1
    reason: str


def groups(dataset: Dataset) -> list[list[int]]:
    """The episodes of each task. Small tasks share one group. Corrections are not comparable, so they are in none."""
    by_task = [list(filter(dataset.is_whole, episodes)) for episodes in dataset.episodes_by_task.values()]
    rest = [episode for episodes in by_task if len(episodes) < FEWEST_OTHERS for episode in episodes]
    return [episodes for episodes in (*by_task, rest) if len(episodes) >= FEWEST_OTHERS]


def spread(values: Numbers) -> float:
    """A standard deviation that is robust to a few bad episodes."""
    return float(np.median(np.abs(values - np.median(values))) / _MAD)


def excess(values: Numbers, factor: float, deviations: float = 4) -> Numbers:
    """Above 1 where a positive value is `factor` times the usual one, and that many deviations above it too."""
    logs = np.log(np.maximum(values, 1e-12))
    return np.asarray((logs - np.median(logs)) / max(np.log(factor), deviations * spread(logs)))


def isolation(points: NDArray[Any]) -> Numbers:
    """The distance from each of `points` (episodes, ...) to its third-nearest neighbour, so that pairs count too."""
    flat = points.reshape(len(points), -1).astype(np.float64)
    others = flat[:: len(flat) // _MOST_COMPARED + 1]
    distances = np.sqrt([np.square(others - point).mean(axis=1) for point in flat])
    return np.sort(distances, axis=1)[:, min(3, len(others) // 3)]


def smoothed(values: NDArray[Any], width: int) -> Numbers:
    """A moving average along the first axis."""
    padded = np.pad(values, [(width // 2 + 1, (width - 1) // 2)] + [(0, 0)] * (values.ndim - 1), "edge")
    sums = padded.cumsum(axis=0, dtype=np.float64)
    return np.asarray((sums[width:] - sums[:-width]) / width)


def scaled(table: NDArray[np.float32]) -> Numbers:
    """Divided by each column's standard deviation. A constant column stays constant."""
    deviations = table.std(axis=0, dtype=np.float64)
    return np.asarray(table / np.where(deviations > 1e-6 * np.abs(table).max(axis=0), deviations, np.inf))
