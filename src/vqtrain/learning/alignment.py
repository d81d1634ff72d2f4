"""Where each demonstration reaches each stage of its task, by dynamic time warping."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.learning.curriculum import Curriculum

Integers = NDArray[np.int64]

N_STAGES = 64
_SAMPLES_PER_STAGE = 2
_REFINEMENTS = 3
# The direction of motion distinguishes moving down from moving up, and so one repetition from the next.
_DIRECTION_WEIGHT = 2.0
# The possible numbers of samples from one stage to the next. An unusual speed has a higher cost.
_ADVANCES = np.arange(3 * _SAMPLES_PER_STAGE + 1)
_PACE_COSTS = 0.5 * np.log((_ADVANCES + 0.3) / (_SAMPLES_PER_STAGE + 0.3)) ** 2


def stage_timesteps(dataset: Dataset, all_timesteps: list[Integers]) -> Integers:
    """The timesteps (episodes, N_STAGES) at which some demonstrations of one task reach each stage."""
    shares = np.linspace(0, 1, N_STAGES * _SAMPLES_PER_STAGE)
    sampled = np.array([timesteps[(shares * (len(timesteps) - 1)).round().astype(int)] for timesteps in all_timesteps])
    typical = int(np.argsort([len(timesteps) for timesteps in all_timesteps], kind="stable")[len(all_timesteps) // 2])
    paths = dataset.present_state[sampled].astype(np.float64)
    return np.take_along_axis(sampled, align(paths, typical), axis=1)


def align(paths: NDArray[np.float64], typical: int) -> Integers:
    """The index of the sample at each stage, for paths (episodes, samples, S).

    The template starts as the `typical` path, because a plain mean would average out a repeated motion.
    """
    scaled = paths / (paths.std(axis=(0, 1)) + 1e-6 * np.abs(paths).max(axis=(0, 1)) + 1e-12)
    moves = np.gradient(scaled, axis=1)
    speeds = np.linalg.norm(moves, axis=2, keepdims=True)
    features = np.concatenate([scaled, _DIRECTION_WEIGHT * moves / (speeds + speeds.mean() / 2 + 1e-12)], axis=2)
    template = features[typical, ::_SAMPLES_PER_STAGE]
    for _ in range(_REFINEMENTS):
        # The squared distances (episodes, stages, samples), without a constant term.
        costs = np.square(features).sum(axis=2)[:, None] - 2 * template @ features.swapaxes(1, 2)
        stages = _cheapest_paths(costs)
        template = np.take_along_axis(features, stages[..., None], axis=1).mean(axis=0)
    return stages


def _cheapest_paths(costs: NDArray[np.float64]) -> Integers:
    """A sample for each stage. The path runs from the first sample to the last, and never goes backwards."""
    n_episodes, n_stages, n_samples = costs.shape
    totals = np.where(np.arange(n_samples) == 0, costs[:, 0], np.inf)
    advances = np.zeros(costs.shape, np.int8)
    for stage in range(1, n_stages):
        padded = np.pad(totals, [(0, 0), (_ADVANCES[-1], 0)], constant_values=np.inf)
        options = padded[:, _ADVANCES[-1] + np.arange(n_samples)[:, None] - _ADVANCES] + _PACE_COSTS
        advances[:, stage] = options.argmin(axis=2)
        totals = costs[:, stage] + options.min(axis=2)
    samples = np.full((n_episodes, n_stages), n_samples - 1)
    for stage in range(n_stages - 1, 0, -1):
        samples[:, stage - 1] = samples[:, stage] - advances[np.arange(n_episodes), stage, samples[:, stage]]
    return samples


def aligned_progress(curriculum: Curriculum) -> NDArray[np.float32]:
    """Each timestep's progress through the stages, from 0 to 1. NaN in corrections and in held-out episodes."""
    dataset = curriculum.split.dataset
    training = set(curriculum.split.training)
    progress = np.full(len(dataset.actions), np.nan, np.float32)
    for of_task in dataset.episodes_by_task.values():
        episodes = [episode for episode in of_task if episode in training and dataset.is_whole(episode)]
        if not episodes:
            continue
        stages = stage_timesteps(dataset, [curriculum.timesteps(episode) for episode in episodes])
        for episode, reached in zip(episodes, stages, strict=True):
            timesteps = dataset.episodes[episode]
            progress[timesteps] = np.interp(timesteps, reached, np.linspace(0, 1, N_STAGES))
    return progress
