"""What a run teaches beyond the recorded actions: how to recover from a push, and where a camera should look."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Features
from vqtrain.learning.curriculum import Curriculum
from vqtrain.policy.heads import N_OUTLINE_STEPS

# Of a push, the share that a robot under velocity control should undo within one chunk.
_UNDONE_SHARE = 0.7


def driven_columns(features: Features) -> NDArray[np.bool_]:
    """Per state column, whether it belongs to a vector that the actions move. An object's place is not pushed."""
    mask, driven = np.zeros(len(features.state_names), bool), set(features.space.drives.values())
    for columns in (features.state_columns(vector.key) for vector in features.states):
        mask[columns] = bool(driven.intersection(columns))
    return mask


def recovery_gains(features: Features, chunk_size: int) -> NDArray[np.float32]:
    """(S, A): by how much to change each velocity for a push of the state. A position target leads back as it is."""
    gains = np.zeros((len(features.state_names), len(features.action_names)), np.float32)
    for action, joint in enumerate(features.space.joints):
        if joint.kind == "velocity" and joint.state is not None and not joint.levels:
            gains[joint.state, action] = -_UNDONE_SHARE / (joint.gain * chunk_size)
    return gains


def outlines(curriculum: Curriculum, by_task: bool) -> NDArray[np.float32]:
    """(episodes, N_OUTLINE_STEPS, S): each episode's states at even steps, against the others', or NaN."""
    dataset, shares = curriculum.split.dataset, np.linspace(0, 1, N_OUTLINE_STEPS + 1)[1:]
    numbers = list(dataset.episodes)
    ends = np.array([curriculum.rows(episode)[[0, -1]] for episode in numbers])
    outlines = dataset.state[(ends[:, :1] + shares * np.diff(ends)).astype(int)].astype(np.float64)
    is_whole, scaled = np.array(list(map(dataset.is_whole, numbers))), np.full(outlines.shape, np.nan, np.float32)
    for episodes in dataset.episodes_by_task.values() if by_task else [numbers]:
        own = np.isin(numbers, episodes) & is_whole
        if len(known := outlines[own & np.isin(numbers, curriculum.split.training)]):
            # The second term keeps a step at which episodes nearly agree from magnifying noise.
            spread = known.std(axis=0) + 0.1 * known.std(axis=(0, 1)) + 1e-6 * np.abs(known).max(axis=(0, 1)) + 1e-12
            # Where they all agree there is nothing to see, and asking for a constant teaches the cameras to go blind.
            is_varied = known.std(axis=0) > 0.1 * spread
            scaled[own] = np.where(is_varied, (outlines[own] - known.mean(axis=0)) / spread, np.nan)
    return scaled
