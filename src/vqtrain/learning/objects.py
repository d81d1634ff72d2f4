"""One scale for the positions of objects in the state.

Scaled by itself, a few millimetres of scatter would be as large an input as a move across the table. It identifies each
episode, so the policy would memorize the episodes' waypoints instead of reading the positions.
"""

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Features

# Columns whose deviations differ by more than this factor are taken to be in different units.
_SAME_UNIT_RATIO = 25
# Of --policy.state_noise, for objects. It must hide that scatter.
OBJECT_NOISE_FACTOR = 2.0


def object_scale_factors(features: Features, state: NDArray[np.float32]) -> NDArray[np.float64]:
    """Per state column, by how much to raise its scale and its noise. All 1 for a policy without waypoints."""
    deviations = state.std(axis=0, dtype=np.float64)
    factors = np.ones(state.shape[1])
    for vector in features.states if features.grippers else []:
        columns = [column for column in features.state_columns(vector.key) if deviations[column] > 0]
        if columns and not features.is_robot_state[columns[0]]:
            ratios = np.quantile(deviations[columns], 0.75) / deviations[columns]
            factors[columns] = np.where(ratios < _SAME_UNIT_RATIO, ratios.clip(min=1), 1)
    return factors
