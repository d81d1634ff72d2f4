"""Filling a trained policy's `StatusTable` from the demonstrations, with its threshold from the held-out ones."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.learning.batches import Batches
from vqtrain.learning.order import generator
from vqtrain.learning.progress import progress_labels
from vqtrain.policy.model import VQBeT
from vqtrain.policy.status_table import NEIGHBOURS, StatusTable
from vqtrain.runtime.status import PROGRESS_STEP
from vqtrain.runtime.units import is_force

Timesteps = NDArray[np.int64]

_MOST_TIMESTEPS = 2048
_MOST_TRIAL_TIMESTEPS = 128
_TIMESTEPS_AT_ONCE = 64
# An observation is strange this much further out than all but a few of the held-out ones.
_QUANTILE = 0.98
_MARGIN = 1.1
# In deviations of each joint.
_IMPRECISION = 0.03
# No direction counts as steadier than this share of the mean.
_FLOOR = 0.1
# Nor does any place count as denser than this share of the mean spacing.
_LEAST_SPACING = 0.6


@torch.no_grad()
def _described(
    model: VQBeT, batches: Batches, timesteps: Timesteps, cached: list[Tensor] | None = None, noise: Tensor | float = 0
) -> list[Tensor]:
    seen = batches.dataset.windows(timesteps, model.config, with_images=not cached).observation
    encoded = [own.to(model.device) for own in cached] if cached else model.encode_images(seen.images)
    return [part.cpu() for part in model.describe(seen.state + noise, encoded, seen.task)[1]]


def _nearest_others(points: Tensor, episodes: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's distances to the nearest rows of other episodes, and their places. With one episode, of that."""
    distances = torch.cdist(points, points)
    is_own = episodes[:, None] == episodes
    distances, places = distances.masked_fill(is_own & ~is_own.all(), distances.max()).sort(stable=True)
    return distances[:, :NEIGHBOURS], places[:, :NEIGHBOURS]


def _metric(parts: list[Tensor], episodes: Tensor, ignored: list[int]) -> Tensor:
    """Whitens how rows differ from other episodes' nearest. A thing that is missing or left behind then stands out."""
    # At first the state, each camera's keypoints and their strengths weigh alike.
    scales = torch.cat(
        [1 / (part.var(dim=0, correction=0).sum().sqrt() + 1e-6).expand(part.shape[1]) for part in parts]
    )
    scales[ignored] = 0
    points = (torch.cat(parts, dim=1) * scales).double()
    misses = points - points[_nearest_others(points, episodes)[1]].mean(dim=1)
    variances, axes = torch.linalg.eigh(misses.T @ misses / len(misses))
    spreads = (variances + _FLOOR * variances.mean() + 1e-6).sqrt()
    return torch.div(scales[:, None] * axes, spreads).float()


def build_status_table(model: VQBeT, batches: Batches, gather: Callable[[Any], list[Any]]) -> StatusTable | None:
    """`gather` lists every rank's value."""
    curriculum = batches.setup.curriculum
    dataset = batches.dataset
    labels = progress_labels(curriculum)
    split = curriculum.split
    if np.isnan(labels[split.training_timesteps]).all():
        return None
    own_share = [
        (n, timesteps, _described(model, batches, timesteps, cached))
        for n, timesteps, cached in batches.latest(_MOST_TIMESTEPS)
    ]
    _, groups_timesteps, groups_parts = zip(*sorted(itertools.chain(*gather(own_share))), strict=True)
    timesteps = np.concatenate(groups_timesteps)
    parts = list(map(torch.cat, zip(*groups_parts, strict=True)))
    described = torch.cat(parts, dim=1)
    table = StatusTable(*described.shape)
    episodes = torch.from_numpy(dataset.episode_indices(timesteps))
    # A force sensor's zero drifts, which makes no scene unfamiliar.
    forces = [is_force(vector.key, name) for vector in model.features.states for name in vector.names]
    table.origin = described.mean(dim=0)
    table.metric = _metric(parts, episodes, np.flatnonzero(forces).tolist())
    table.keys = (described - table.origin) @ table.metric
    table.progress = torch.from_numpy(labels[timesteps])
    spacings = _nearest_others(table.keys, episodes)[0].mean(dim=1)
    table.spacings = spacings.clamp(min=_LEAST_SPACING * float(spacings.mean()) + 1e-3)
    table.tasks = torch.from_numpy(dataset.task_numbers[timesteps]).float()
    if (is_unknown := table.progress.isnan()).all():
        return None
    # A correction's row is as far on as the demonstrations' rows nearest to it.
    distances = table.distances(described[is_unknown], None).masked_fill(is_unknown, torch.inf)
    table.progress[is_unknown] = table.recall(distances)[0].nan_to_num(0.5)

    deviations = dataset.state[split.training_timesteps].std(axis=0) * model.features.is_robot_state

    def noise_for(timesteps: Timesteps) -> Tensor:
        """A policy is less exact than the most regular demonstrations, and that must not look strange."""
        drawn = generator(batches.setup.seed, "status", int(timesteps[0])).standard_normal(
            (len(timesteps), 1, len(deviations))
        )
        return torch.from_numpy(_IMPRECISION * deviations * drawn).float()

    def usual_novelty(trial_episodes: list[int]) -> Tensor:
        """A training episode is compared with the others."""
        trial_timesteps = dataset.with_own_images(dataset.timesteps_of(trial_episodes))
        trial_timesteps = trial_timesteps[:: len(trial_timesteps) // _MOST_TRIAL_TIMESTEPS + 1]
        groups = np.array_split(trial_timesteps, len(trial_timesteps) // _TIMESTEPS_AT_ONCE + 1)
        trials = torch.cat([torch.cat(_described(model, batches, own, noise=noise_for(own)), dim=1) for own in groups])
        tasks = torch.from_numpy(dataset.task_numbers[trial_timesteps]) if model.task else None
        distances = table.distances(trials, tasks)
        is_own = torch.from_numpy(
            dataset.episode_indices(trial_timesteps)[:, None] == dataset.episode_indices(timesteps)
        )
        return table.recall(distances.masked_fill(is_own & ~is_own.all(), distances.max()))[1].quantile(_QUANTILE)

    # A few held-out episodes seldom show how far apart ordinary ones can lie, so the training episodes count too.
    quantiles = [usual_novelty(own) for own in (split.held_out, split.training) if own]
    table.threshold = _MARGIN * torch.stack(quantiles).max().clamp(min=1e-3)
    longest = max(
        len(timesteps) for episode, timesteps in dataset.as_recorded.episodes.items() if dataset.is_whole(episode)
    )
    table.longest_stall = torch.tensor(max(2 * PROGRESS_STEP * longest, model.config.n_executed_actions))
    return table.to(model.device)
