"""Whom an episode is compared with, and what counts as far from them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset

Numbers = NDArray[np.float64]

FEWEST_OTHERS = 5
_MOST_COMPARED = 200
# The median absolute deviation of a normal distribution, in its standard deviations.
_MAD = 0.6745


class Suspicion(NamedTuple):
    episode: int
    severity: float  # 1 is just enough to be told
    reason: str


def groups(dataset: Dataset) -> list[list[int]]:
    """The episodes of each task. Tasks with too few are taken together. Corrections resemble nothing, and have none."""
    by_task = [list(filter(dataset.is_whole, episodes)) for episodes in dataset.episodes_by_task.values()]
    rest = [episode for episodes in by_task if len(episodes) < FEWEST_OTHERS for episode in episodes]
    return [episodes for episodes in (*by_task, rest) if len(episodes) >= FEWEST_OTHERS]


def spread(values: Numbers) -> float:
    """A standard deviation that a few spoiled episodes do not widen."""
    return float(np.median(np.abs(values - np.median(values))) / _MAD)


def excess(values: Numbers, factor: float, deviations: float = 4) -> Numbers:
    """Above 1 where a positive value is `factor` times the usual one, and that many deviations above it too."""
    logs = np.log(np.maximum(values, 1e-12))
    return np.asarray((logs - np.median(logs)) / max(np.log(factor), deviations * spread(logs)))


def loneliness(points: NDArray[Any]) -> Numbers:
    """How far each of `points` (episodes, ...) lies from its third-nearest fellow, so that a pair cannot hide."""
    flat = points.reshape(len(points), -1).astype(np.float64)
    others = flat[:: len(flat) // _MOST_COMPARED + 1]
    distances = np.sqrt([np.square(others - point).mean(axis=1) for point in flat])
    return np.sort(distances, axis=1)[:, min(3, len(others) // 3)]


def smoothed(values: NDArray[Any], width: int) -> Numbers:
    """A moving average along the rows."""
    padded = np.pad(values, [(width // 2 + 1, (width - 1) // 2)] + [(0, 0)] * (values.ndim - 1), "edge")
    sums = padded.cumsum(axis=0, dtype=np.float64)
    return np.asarray((sums[width:] - sums[:-width]) / width)


def scaled(table: NDArray[np.float32]) -> Numbers:
    """In each column's deviations. A constant column stays constant."""
    deviations = table.std(axis=0, dtype=np.float64)
    return np.asarray(table / np.where(deviations > 1e-6 * np.abs(table).max(axis=0), deviations, np.inf))
