"""When an episode's states left those of the demonstrations, and which demonstration it was nearest to."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.diagnosis.attempt import Attempt, Cause
from vqtrain.runtime.column_stats import ColumnStats

_MOST_DEMONSTRATIONS = 100
_POINTS_PER_DEMONSTRATION = 150
_MOST_COMPARED_STEPS = 2000
# An episode has left once it is this many times as far away as nearly all demonstrated timesteps are from the others.
_QUANTILE = 0.99
_MARGIN = 1.5
# As a share of a column's range: how far outside the demonstrated starts a start may lie.
_START_MARGIN = 0.08


class Departure(NamedTuple):
    step: int | None  # None if it never left
    nearest: int  # the demonstration


class DemonstratedPaths:
    def __init__(self, dataset: Dataset, episodes: list[int]) -> None:
        self.dataset = dataset
        self.episodes = episodes[:: len(episodes) // _MOST_DEMONSTRATIONS + 1]
        self._starts = dataset.present_state[[dataset.episodes[episode].start for episode in episodes]]
        # Without a state, all distances are 0.
        self._scales = ColumnStats(dataset.state).scales(floor=0.25) if dataset.state.size else np.ones(0)
        spans = [dataset.episodes[episode] for episode in self.episodes]
        self._timesteps = np.array([np.linspace(s[0], s[-1], _POINTS_PER_DEMONSTRATION, dtype=int) for s in spans])
        to_others = [
            np.delete(self._distances(dataset.state[own]).min(axis=2), index, axis=1).min(axis=1, initial=np.inf)
            for index, own in enumerate(self._timesteps)
        ]
        self._farthest = _MARGIN * np.quantile(to_others, _QUANTILE, method="nearest")

    def _distances(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        """(steps, demonstrations, points)"""
        points = self.dataset.state[self._timesteps.ravel()]
        first, second = (torch.from_numpy(values / self._scales).float() for values in (states, points))
        return torch.cdist(first, second).numpy().reshape(len(states), *self._timesteps.shape)

    def departure(self, attempt: Attempt, latest: int | None) -> Departure:
        """By its own status the policy may be lost earlier. `latest` is a step by which it is known to have left."""
        steps = np.arange(0, len(attempt.state), len(attempt.state) // _MOST_COMPARED_STEPS + 1)
        distances = self._distances(attempt.state[steps]).min(axis=2)
        candidates = [*steps[distances.min(axis=1) > self._farthest][:1], *np.flatnonzero(attempt.is_lost)[:1], latest]
        step = min((int(step) for step in candidates if step is not None), default=None)
        # The first steps tell little: all demonstrations begin alike.
        n_compared = len(steps) if step is None else max(len(steps) // 4, int((steps <= step).sum()))
        return Departure(step, self.episodes[int(distances[:n_compared].mean(axis=0).argmin())])

    def matching_timesteps(self, attempt: Attempt, steps: list[int], episode: int) -> NDArray[np.int64]:
        """For each of the `steps`, the nearest timestep of one demonstration. An end is matched with its end."""
        index = self.episodes.index(episode)
        points = self._distances(attempt.state[steps])[:, index].argmin(axis=1)
        points[np.equal(steps, 0)] = 0
        points[np.equal(steps, len(attempt.state) - 1)] = -1
        return np.asarray(self._timesteps[index, points])

    def uncovered_start(self, attempt: Attempt, names: list[str]) -> Cause | None:
        if not self._starts.size:
            return None
        low = self._starts.min(axis=0)
        high = self._starts.max(axis=0)
        start = attempt.state[0, : len(low)]
        ranges = np.maximum(np.ptp(self.dataset.present_state, axis=0), 1e-3 * self._scales[: len(low)])
        excess = np.abs(start - start.clip(low, high)) / ranges
        if excess[column := int(excess.argmax())] < _START_MARGIN:
            return None
        return Cause(
            "start",
            f"No demonstration starts like this: {names[column]} was {start[column]:.3g}, but the demonstrations start "
            f"from {low[column]:.3g} to {high[column]:.3g}. Start in that range, or record episodes from this pose.",
        )
