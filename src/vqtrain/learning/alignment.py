"""Where each demonstration reaches each stage of its task, by dynamic time warping."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.learning.curriculum import Curriculum

Integers = NDArray[np.int64]

N_STAGES = 64
_SAMPLES_IN_A_STAGE = 2
_REFINEMENTS = 3
# The direction of motion tells the way down from the way up, and so one repetition from the next.
_DIRECTION_WEIGHT = 2.0
# From one stage to the next, an episode advances by so many samples, at a cost for an unusual pace.
_ADVANCES = np.arange(3 * _SAMPLES_IN_A_STAGE + 1)
_PACE_COSTS = 0.5 * np.log((_ADVANCES + 0.3) / (_SAMPLES_IN_A_STAGE + 0.3)) ** 2


def stage_timesteps(dataset: Dataset, all_timesteps: list[Integers]) -> Integers:
    """From the rows of some demonstrations of one task, those (episodes, N_STAGES) at which they reach each stage."""
    shares = np.linspace(0, 1, N_STAGES * _SAMPLES_IN_A_STAGE)
    sampled = np.array([timesteps[(shares * (len(timesteps) - 1)).round().astype(int)] for timesteps in all_timesteps])
    typical = int(np.argsort([len(timesteps) for timesteps in all_timesteps], kind="stable")[len(all_timesteps) // 2])
    paths = dataset.present_state[sampled].astype(np.float64)
    return np.take_along_axis(sampled, align(paths, typical), axis=1)


def align(paths: NDArray[np.float64], typical: int) -> Integers:
    """For paths (episodes, samples, S), the sample at each stage.

    The stages start as those of the `typical` path, since a plain mean would blur a repeated motion away.
    """
    scaled = paths / (paths.std(axis=(0, 1)) + 1e-6 * np.abs(paths).max(axis=(0, 1)) + 1e-12)
    moves = np.gradient(scaled, axis=1)
    speeds = np.linalg.norm(moves, axis=2, keepdims=True)
    features = np.concatenate([scaled, _DIRECTION_WEIGHT * moves / (speeds + speeds.mean() / 2 + 1e-12)], axis=2)
    template = features[typical, ::_SAMPLES_IN_A_STAGE]
    for _ in range(_REFINEMENTS):
        # The squared distances (episodes, stages, samples), less a term that no choice changes.
        costs = np.square(features).sum(axis=2)[:, None] - 2 * template @ features.swapaxes(1, 2)
        stages = _cheapest_paths(costs)
        template = np.take_along_axis(features, stages[..., None], axis=1).mean(axis=0)
    return stages


def _cheapest_paths(costs: NDArray[np.float64]) -> Integers:
    """A sample for each stage, from the first sample to the last, and never back."""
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
    """Per row, how far through the stages it is, from 0 to 1. NaN in corrections, and in held-out episodes."""
    dataset = curriculum.split.dataset
    training = set(curriculum.split.training)
    progress = np.full(len(dataset.actions), np.nan, np.float32)
    for of_task in dataset.episodes_by_task.values():
        if episodes := [episode for episode in of_task if episode in training and dataset.is_whole(episode)]:
            for episode, reached in zip(
                episodes, stage_timesteps(dataset, list(map(curriculum.timesteps, episodes))), strict=True
            ):
                timesteps = dataset.episodes[episode]
                progress[timesteps] = np.interp(timesteps, reached, np.linspace(0, 1, N_STAGES))
    return progress
