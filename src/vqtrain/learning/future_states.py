"""The targets of the auxiliary "outline" loss: the states that an episode reaches later."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from vqtrain.learning.curriculum import Curriculum

N_FUTURE_STATES = 8
_STAGES_PER_TARGET = 8
_TIMESTEPS_PER_STAGE = 2
_REFINEMENTS = 3
_N_STAGES = N_FUTURE_STATES * _STAGES_PER_TARGET
# A state stays a target for this share of its episode after it was reached.
_GRACE = 0.05


class FutureStates:
    """Each episode's states at a few stages of its task, relative to the mean of the episodes.

    States at the same stage, unlike those at the same time, differ by object positions and not by speed. An image shows
    those positions.
    """

    def __init__(self, curriculum: Curriculum, by_task: bool) -> None:
        self.dataset = dataset = curriculum.split.dataset
        places = {episode: n for n, episode in enumerate(dataset.episodes)}
        training = set(curriculum.split.training)
        self.states = np.full((len(places), N_FUTURE_STATES, dataset.state.shape[1]), np.nan, np.float32)
        self.last_timesteps = np.zeros((len(places), N_FUTURE_STATES))
        groups = list(dataset.episodes_by_task.values()) if by_task else [list(places)]
        for group in groups:
            episodes = [episode for episode in group if episode in training and dataset.is_whole(episode)]
            if not episodes:
                continue
            timesteps = np.array([_evenly_spaced(curriculum.timesteps(episode)) for episode in episodes])
            stages = align(dataset.state[timesteps].astype(np.float64))
            reached = np.take_along_axis(timesteps, stages[:, _STAGES_PER_TARGET - 1 :: _STAGES_PER_TARGET], axis=1)
            indices = [places[episode] for episode in episodes]
            self.states[indices] = _differences(dataset.state[reached].astype(np.float64))
            self.last_timesteps[indices] = reached + _GRACE * (timesteps[:, -1:] - timesteps[:, :1])

    def __getitem__(self, timesteps: NDArray[np.int64]) -> NDArray[np.float32]:
        """(B, N_FUTURE_STATES, S). Past states are NaN: an image does not show where an object was before it moved."""
        places = self.dataset.episode_indices(timesteps)
        is_ahead = timesteps[:, None] <= self.last_timesteps[places]
        return np.where(is_ahead[..., None], self.states[places], np.float32("nan"))


def _evenly_spaced(timesteps: NDArray[np.int64]) -> NDArray[np.int64]:
    shares = np.linspace(0, 1, _N_STAGES * _TIMESTEPS_PER_STAGE)
    indices: NDArray[np.int64] = (shares * (len(timesteps) - 1)).round().astype(int)
    return timesteps[indices]


def align(paths: NDArray[np.float64]) -> NDArray[np.int64]:
    """Where each path (episodes, timesteps, S) reaches each stage of the mean path, by dynamic time warping."""
    scaled = paths / (paths.std(axis=(0, 1)) + _rounding(paths))
    stages = np.tile(np.arange(0, paths.shape[1], _TIMESTEPS_PER_STAGE), (len(paths), 1))
    for _ in range(_REFINEMENTS):
        reached = np.take_along_axis(scaled, stages[..., None], axis=1)
        # A column that varies at a stage, as above a randomly placed object, says little about that stage's timing.
        mean = reached.mean(axis=0)[:, None]
        variance = reached.var(axis=0)[:, None] + 0.05
        stages = np.array([_cheapest_path(((path - mean) ** 2 / variance).sum(axis=-1)) for path in scaled])
    return stages


def _cheapest_path(costs: NDArray[np.float64]) -> list[int]:
    """A timestep for each stage, given costs (stages, timesteps). It runs from first to last, never backwards."""
    costs[0, 1:] = np.inf
    for earlier, later in pairwise(costs):
        later += np.minimum.accumulate(earlier)
    path = [costs.shape[1] - 1]
    for stage in costs[-2::-1]:
        path.append(int(stage[: path[-1] + 1].argmin()))
    return path[::-1]


def _differences(states: NDArray[np.float64]) -> NDArray[np.float64]:
    # The second term avoids magnifying noise where the episodes nearly agree.
    spread = states.std(axis=0) + 0.3 * states.std(axis=(0, 1)) + _rounding(states)
    # Where all episodes agree, the target is a constant. That would teach the encoder to ignore the image.
    return np.where(states.std(axis=0) > 0.1 * spread, (states - states.mean(axis=0)) / spread, np.nan)


def _rounding(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(1e-6 * np.abs(values).max(axis=(0, 1)) + 1e-12)
