"""How much a hand on a leader arm, or a sensor, trembles."""

import numpy as np
from numpy.typing import NDArray

# The peak-to-peak size of a tremor is about this many times its mean reversal.
_REACH = 30


def tremor_reach(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each column of (timesteps, columns), how far tremor alone may move it.

    Tremor reverses its direction from one timestep to the next all the time. Deliberate motion, however slow or
    abrupt, almost never does.
    """
    if len(values) < 3:
        return np.zeros(values.shape[1])
    steps = np.diff(values, axis=0)
    reverses = steps[1:] * steps[:-1] < 0
    turned_back = np.minimum(np.abs(steps[1:]), np.abs(steps[:-1])) * reverses
    # A few large reversals are glitches, or jumps between episodes.
    return np.asarray(_REACH * turned_back.clip(max=np.quantile(turned_back, 0.98, axis=0)).mean(axis=0))


def movement_scale(values: NDArray[np.float64], reach: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each column's standard deviation, or more if it is mostly tremor, so that tremor counts as little movement."""
    return np.asarray(np.maximum(values.std(axis=0), 10 * reach) + 1e-12)
