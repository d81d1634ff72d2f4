"""A shared scale for the positions of objects in the state.

If each column were normalized separately, a few millimetres of scatter would be as large as a move across the table.
That scatter identifies each episode, so the policy would memorize waypoints instead of reading the positions.
"""

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Features

# Columns whose standard deviations differ by more than this factor are assumed to be in different units.
_SAME_UNIT_RATIO = 25
# These multiply --policy.state_noise for objects. Key taps are coarse, so more noise costs them no precision.
_NOISE_FACTOR = 0.5
_NOISE_FACTOR_FOR_TAPS = 2.0


def object_noise_factor(features: Features) -> float:
    """The noise hides that scatter."""
    return _NOISE_FACTOR_FOR_TAPS if features.summed_actions else _NOISE_FACTOR


def object_scale_factors(features: Features, state: NDArray[np.float32]) -> NDArray[np.float64]:
    """Per state column, by how much to raise its scale and its noise. All 1 for a policy without waypoints."""
    deviations = state.std(axis=0, dtype=np.float64)
    factors = np.ones(state.shape[1])
    if not features.grippers:
        return factors
    for vector in features.states:
        columns = [column for column in features.state_columns(vector.key) if deviations[column] > 0]
        if columns and not features.is_robot_state[columns[0]]:
            ratios = np.quantile(deviations[columns], 0.75) / deviations[columns]
            factors[columns] = np.where(ratios < _SAME_UNIT_RATIO, ratios.clip(min=1), 1)
    return factors
