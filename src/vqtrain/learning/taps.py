"""Velocities that come in short taps, from a keyboard or a joystick."""

import numpy as np

from vqtrain.data.dataset import Dataset
from vqtrain.learning.grasps import find_grippers

# Over an eighth of a chunk, steady velocities keep a correlation of 0.9 or more, and taps one of 0.6 or less.
_MIN_STEADY_CORRELATION = 0.8


def velocity_columns(dataset: Dataset) -> list[int]:
    """The known velocities, and any column with no matching state that rests at zero and takes both signs.

    A keyboard, a gamepad or a SpaceMouse gives such columns when the state has other joints than those that it moves.
    """
    columns = []
    for column, (joint, values) in enumerate(zip(dataset.space.joints, dataset.actions.T, strict=True)):
        rests_at_zero = values.min() < 0 < values.max() and abs(np.median(values)) < 0.02 * np.ptp(values)
        if joint.kind == "velocity" or (joint.kind != "position" and rests_at_zero):
            columns.append(column)
    grippers = find_grippers(dataset)
    return [column for column in columns if column not in grippers]


def is_tapped(dataset: Dataset, chunk_size: int) -> bool:
    """Whether to learn the velocities' sum. That does not suit steady ones: the policy moves a little too slowly."""
    velocities = dataset.actions[:, velocity_columns(dataset)]
    lag = max(1, chunk_size // 8)
    velocities = velocities[:, np.ptp(velocities, axis=0) > 0].astype(np.float64)
    if not velocities[lag:].size:
        return False
    changes = np.square(velocities[lag:] - velocities[:-lag]).mean(axis=0)
    correlations = 1 - changes / (2 * np.square(velocities).mean(axis=0))
    return bool(np.median(correlations) < _MIN_STEADY_CORRELATION)
