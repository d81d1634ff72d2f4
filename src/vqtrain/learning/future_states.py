"""The targets of the outline loss: the states that an episode passes through later."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from vqtrain.learning.curriculum import Curriculum

N_FUTURE_STATES = 8
_STAGES_IN_A_STEP = 8
_TIMESTEPS_IN_A_STAGE = 2
_REFINEMENTS = 3
_N_STAGES = N_FUTURE_STATES * _STAGES_IN_A_STEP
# A step stays a target for this share of its episode after it was reached.
_GRACE = 0.05


class FutureStates:
    """Each episode's states at the same few stages of its task, as they differ from the other episodes'.

    At the same stage and not the same time, they differ by where things lie, which a frame shows, and not by pace.
    """

    def __init__(self, curriculum: Curriculum, by_task: bool) -> None:
        self.dataset = dataset = curriculum.split.dataset
        places = {episode: n for n, episode in enumerate(dataset.episodes)}
        training = set(curriculum.split.training)
        self.states = np.full((len(places), N_FUTURE_STATES, dataset.state.shape[1]), np.nan, np.float32)
        self.last_timesteps = np.zeros((len(places), N_FUTURE_STATES))
        for episodes in dataset.episodes_by_task.values() if by_task else [list(places)]:
            if own := [episode for episode in episodes if episode in training and dataset.is_whole(episode)]:
                shares = np.linspace(0, 1, _N_STAGES * _TIMESTEPS_IN_A_STAGE)
                timesteps = np.array(
                    [r[(shares * (len(r) - 1)).round().astype(int)] for r in map(curriculum.timesteps, own)]
                )
                stages = align(dataset.state[timesteps].astype(np.float64))
                steps = np.take_along_axis(timesteps, stages[:, _STAGES_IN_A_STEP - 1 :: _STAGES_IN_A_STEP], axis=1)
                at = [places[episode] for episode in own]
                self.states[at] = _differences(dataset.state[steps].astype(np.float64))
                self.last_timesteps[at] = steps + _GRACE * (timesteps[:, -1:] - timesteps[:, :1])

    def __getitem__(self, timesteps: NDArray[np.int64]) -> NDArray[np.float32]:
        """(B, N_OUTLINE_STEPS, S). NaN for the past too: no frame shows where a thing lay before it was moved."""
        places = self.dataset.episode_places(timesteps)
        return np.where(
            (timesteps[:, None] <= self.last_timesteps[places])[..., None], self.states[places], np.float32("nan")
        )


def align(paths: NDArray[np.float64]) -> NDArray[np.int64]:
    """Where each of the courses (episodes, rows, S) reaches each stage of their mean, by dynamic time warping."""
    scaled = paths / (paths.std(axis=(0, 1)) + _rounding(paths))
    stages = np.tile(np.arange(0, paths.shape[1], _TIMESTEPS_IN_A_STAGE), (len(paths), 1))
    for _ in range(_REFINEMENTS):
        reached = np.take_along_axis(scaled, stages[..., None], axis=1)
        # A column that differs at a stage, as over a thing that may lie anywhere, says little of when that stage is.
        mean = reached.mean(axis=0)[:, None]
        variance = reached.var(axis=0)[:, None] + 0.05
        stages = np.array([_cheapest_path(((path - mean) ** 2 / variance).sum(axis=-1)) for path in scaled])
    return stages


def _cheapest_path(costs: NDArray[np.float64]) -> list[int]:
    """For costs (stages, rows), a row for each stage, from the first to the last and never back."""
    costs[0, 1:] = np.inf
    for earlier, later in pairwise(costs):
        later += np.minimum.accumulate(earlier)
    path = [costs.shape[1] - 1]
    for stage in costs[-2::-1]:
        path.append(int(stage[: path[-1] + 1].argmin()))
    return path[::-1]


def _differences(states: NDArray[np.float64]) -> NDArray[np.float64]:
    # The second term keeps a step at which episodes nearly agree from magnifying noise.
    spread = states.std(axis=0) + 0.3 * states.std(axis=(0, 1)) + _rounding(states)
    # Where they all agree there is nothing to see, and asking for a constant teaches the cameras to go blind.
    return np.where(states.std(axis=0) > 0.1 * spread, (states - states.mean(axis=0)) / spread, np.nan)


def _rounding(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(1e-6 * np.abs(values).max(axis=(0, 1)) + 1e-12)
