"""The side task that teaches a camera where to look: to tell from a frame how the rest of its episode will go."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from vqtrain.learning.curriculum import Curriculum
from vqtrain.learning.transforms import Generators, Rows, Target
from vqtrain.policy.heads import N_OUTLINE_STEPS

_STAGES_IN_A_STEP, _ROWS_IN_A_STAGE, _REFINEMENTS = 8, 2, 3
_N_STAGES = N_OUTLINE_STEPS * _STAGES_IN_A_STEP
# A step stays a target for this share of its episode after it was reached.
_GRACE = 0.05


class Outlines(Target):
    """Each episode's states at the same few stages of its task, as they differ from the other episodes'.

    At the same stage and not the same time, they differ by where things lie, which a frame shows, and not by pace.
    """

    name = "outline"

    def __init__(self, curriculum: Curriculum, by_task: bool) -> None:
        self.dataset = dataset = curriculum.split.dataset
        places, training = {episode: n for n, episode in enumerate(dataset.episodes)}, set(curriculum.split.training)
        self.states = np.full((len(places), N_OUTLINE_STEPS, dataset.state.shape[1]), np.nan, np.float32)
        self.last_rows = np.zeros((len(places), N_OUTLINE_STEPS))
        for episodes in dataset.episodes_by_task.values() if by_task else [list(places)]:
            if own := [episode for episode in episodes if episode in training and dataset.is_whole(episode)]:
                shares = np.linspace(0, 1, _N_STAGES * _ROWS_IN_A_STAGE)
                rows = np.array([r[(shares * (len(r) - 1)).round().astype(int)] for r in map(curriculum.rows, own)])
                stages = align(dataset.state[rows].astype(np.float64))
                steps = np.take_along_axis(rows, stages[:, _STAGES_IN_A_STEP - 1 :: _STAGES_IN_A_STEP], axis=1)
                at = [places[episode] for episode in own]
                self.states[at] = _differences(dataset.state[steps].astype(np.float64))
                self.last_rows[at] = steps + _GRACE * (rows[:, -1:] - rows[:, :1])

    def draw(self, rows: Rows, generators: Generators) -> NDArray[np.float32]:
        return self.at(rows)

    def at(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """(B, N_OUTLINE_STEPS, S). NaN for the past too: no frame shows where a thing lay before it was moved."""
        places = self.dataset.episode_places(rows)
        return np.where((rows[:, None] <= self.last_rows[places])[..., None], self.states[places], np.float32("nan"))


def align(courses: NDArray[np.float64]) -> NDArray[np.int64]:
    """Where each of the courses (episodes, rows, S) reaches each stage of their mean, by dynamic time warping."""
    scaled = courses / (courses.std(axis=(0, 1)) + _rounding(courses))
    stages = np.tile(np.arange(0, courses.shape[1], _ROWS_IN_A_STAGE), (len(courses), 1))
    for _ in range(_REFINEMENTS):
        reached = np.take_along_axis(scaled, stages[..., None], axis=1)
        # A column that differs at a stage, as over a thing that may lie anywhere, says little of when that stage is.
        mean, variance = reached.mean(axis=0)[:, None], reached.var(axis=0)[:, None] + 0.05
        stages = np.array([_cheapest_path(((course - mean) ** 2 / variance).sum(axis=-1)) for course in scaled])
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


def _differences(outlines: NDArray[np.float64]) -> NDArray[np.float64]:
    # The second term keeps a step at which episodes nearly agree from magnifying noise.
    spread = outlines.std(axis=0) + 0.3 * outlines.std(axis=(0, 1)) + _rounding(outlines)
    # Where they all agree there is nothing to see, and asking for a constant teaches the cameras to go blind.
    return np.where(outlines.std(axis=0) > 0.1 * spread, (outlines - outlines.mean(axis=0)) / spread, np.nan)


def _rounding(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(1e-6 * np.abs(values).max(axis=(0, 1)) + 1e-12)
