"""Fits a model's normalization, action range and camera scenes to the training episodes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.config.features import Vector
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.dataset import Dataset, Split, Windows
from vqtrain.data.forces import force_columns
from vqtrain.learning.objects import object_scale_factors
from vqtrain.policy.model import VQBeT

_MAX_VALUES = 2_000_000
_N_SCENE_IMAGES = 151
# An idle column spans less than this share of its vector's widest.
_IDLE_SHARE = 0.02
# A column is an object's position if it varies this many times more between episodes than within them.
_MAX_SPREAD_BETWEEN_EPISODES = 10
# A force without any contact spans at most this many times its mean step. It is then scaled down by the factor.
_NOISE_SPAN = 12
_NOISE_FACTOR = 25


def fit_statistics(model: VQBeT, split: Split, is_new: bool, has_new_tokenizer: bool) -> None:
    """A trained model keeps its scales, and its range of actions only widens."""
    dataset = split.dataset
    timesteps = split.training_timesteps
    targets = model.targets
    actions = torch.from_numpy(dataset.actions[timesteps])
    windows = _sampled_windows(dataset, timesteps, model.config)
    known_bounds = [bound[None] for bound in (targets.lowest, targets.highest) if bound.isfinite().all()]
    shown = torch.cat([actions, *known_bounds])
    targets.lowest.copy_(shown.amin(dim=0))
    targets.highest.copy_(shown.amax(dim=0))
    if is_new:
        model.state.fit(torch.from_numpy(dataset.state[timesteps]), windows.observation.state)
        model.state.scaler.respread(_idle_spreads(dataset, dataset.state_vectors, dataset.state))
        model.state.scaler.respread(_noise_spreads(dataset))
        factors = object_scale_factors(model.features, dataset.state[timesteps])
        scaler = model.state.scaler
        scaler.respread({n: factors[n] * float(scaler.spread[n]) for n in np.flatnonzero(factors > 1).tolist()})
    scenery = dataset.images_at(timesteps[np.linspace(0, len(timesteps) - 1, _N_SCENE_IMAGES).astype(int)])
    for encoder, images in zip(model.encoders, scenery, strict=True):
        encoder.fit(torch.from_numpy(images))
    if has_new_tokenizer:
        is_endless = any(rotation.is_endless for rotation in dataset.space.rotations)
        chunks = targets.unscaled(windows.actions, windows.observation.state)
        targets.scaler.fit(chunks if targets.any_relative or targets.any_summed or is_endless else actions)
        # A summed velocity is at its largest at the end of a chunk.
        typical = [
            chunks[:, :, -1, column].flatten() if column in model.features.summed_actions else actions[:, column]
            for column in range(actions.shape[1])
        ]
        spreads = _usual_speeds(dataset, typical) if targets.scaler.scaling == "MIN_MAX" else {}
        for column, (middle, spread) in spreads.items():
            targets.scaler.origin[column] = middle - spread
            targets.scaler.spread[column] = spread
        targets.scaler.respread(_idle_spreads(dataset, dataset.action_vectors, dataset.actions))


def _idle_spreads(dataset: Dataset, vectors: list[Vector], table: NDArray[np.float32]) -> dict[int, float]:
    """Larger spreads for columns that only jitter. Otherwise their noise would be scaled up like real movement."""
    owners = np.repeat(range(len(vectors)), [vector.width for vector in vectors])
    spans = np.ptp(table, axis=0)
    steps = np.abs(np.diff(table, axis=0)[~dataset.is_first[1:]]).sum(axis=0) / len(table)
    within = np.median([np.ptp(table[timesteps], axis=0) for timesteps in dataset.episodes.values()], axis=0)
    widest = np.array([spans[owners == owner].max() for owner in owners])
    is_idle = (spans < _IDLE_SHARE * widest) & (steps > within / 10) & (spans < _MAX_SPREAD_BETWEEN_EPISODES * within)
    return {column: float(widest[column]) / 4 for column in np.flatnonzero(is_idle).tolist()}


def _noise_spreads(dataset: Dataset) -> dict[int, float]:
    """Larger spreads for forces that show only noise. Otherwise a drift of the sensor's zero would be a huge input."""
    forces = force_columns(dataset)
    steps = np.abs(np.diff(dataset.state, axis=0)[~dataset.is_first[1:]]).sum(axis=0) / len(dataset.state)
    spans = np.ptp(dataset.state, axis=0)
    return {
        n: _NOISE_FACTOR * float(spans[n]) for n in np.flatnonzero(spans < _NOISE_SPAN * steps).tolist() if forces[n]
    }


def _usual_speeds(dataset: Dataset, columns: list[Tensor]) -> dict[int, tuple[float, float]]:
    """The middle and half-range of each velocity whose few largest values would compress all the others."""
    found = {}
    for column, joint in enumerate(dataset.space.joints):
        values = columns[column].numpy()
        if joint.kind in ("velocity", "plain") and not joint.levels and values.any():
            # Of the moving timesteps, so that a joint which is seldom used keeps its scale.
            low, high = np.quantile(values[values != 0], [0.02, 0.98]).tolist()
            if 0 < 3 * (high - low) < np.ptp(values):
                found[column] = (low + high) / 2, high - low
    return found


def _sampled_windows(dataset: Dataset, timesteps: NDArray[np.int64], config: PolicyConfig) -> Windows:
    values_per_timestep = len(config.query_steps) * config.action_chunk_size * dataset.actions.shape[1]
    values_per_timestep += config.n_obs_steps * dataset.state.shape[1]
    sampled = timesteps[:: len(timesteps) * values_per_timestep // _MAX_VALUES + 1]
    # Add the timesteps of each column's extremes, or a column that rarely changes could pass for constant.
    tables = (dataset.actions[timesteps], dataset.state[timesteps])
    extremes = timesteps[np.concatenate([find(table, axis=0) for table in tables for find in (np.argmin, np.argmax)])]
    return dataset.windows(np.union1d(sampled, extremes), config, False)
