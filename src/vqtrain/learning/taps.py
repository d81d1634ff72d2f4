"""Velocities that come from taps of a key or flicks of a stick."""

import numpy as np

from vqtrain.data.dataset import Dataset
from vqtrain.learning.grasps import find_grippers

# Over an eighth of a chunk, steady velocities keep a correlation of 0.9 or more, and taps one of 0.6 or less.
_LEAST_STEADY_CORRELATION = 0.8


def velocity_columns(dataset: Dataset) -> list[int]:
    """The known velocities, and any column that no state explains but that rests at zero between two directions.

    That is how a key, a gamepad or a SpaceMouse reads when the state is of other joints than the ones that it moves.
    """
    columns = []
    for column, (joint, values) in enumerate(zip(dataset.space.joints, dataset.actions.T, strict=True)):
        rests_at_zero = values.min() < 0 < values.max() and abs(np.median(values)) < 0.02 * np.ptp(values)
        if joint.kind == "velocity" or (joint.kind != "position" and rests_at_zero):
            columns.append(column)
    grippers = find_grippers(dataset)
    return [column for column in columns if column not in grippers]


def is_tapped(dataset: Dataset, chunk_size: int) -> bool:
    """Steady velocities are better learned one by one: a policy that learns their sum moves a little too slowly."""
    velocities = dataset.actions[:, velocity_columns(dataset)]
    lag = max(1, chunk_size // 8)
    velocities = velocities[:, np.ptp(velocities, axis=0) > 0].astype(np.float64)
    if not velocities[lag:].size:
        return False
    changes = np.square(velocities[lag:] - velocities[:-lag]).mean(axis=0)
    correlations = 1 - changes / (2 * np.square(velocities).mean(axis=0))
    return bool(np.median(correlations) < _LEAST_STEADY_CORRELATION)
