"""Where the arm turns straight back without a grasp or release, as when it dips an object or touches a surface."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.runtime.column_stats import ColumnStats

# The moves before and after a timestep are measured over this time.
_MOVE_SECONDS = 0.4
# The way back is at least this share of the arm's mean move, and the cosine between the two moves at most this.
_LEAST_RETURN = 0.4
_MOST_COSINE = -0.85
# The arm also turns back at a grasp or release, which is a waypoint already.
_CLEAR_SECONDS = 0.8


def reversals(dataset: Dataset, joints: list[int], gripper_events: NDArray[np.int64]) -> NDArray[np.int64]:
    """The timesteps, in order. `joints` are the arm's state columns."""
    span = max(1, round(_MOVE_SECONDS * dataset.fps))
    timesteps = np.arange(len(dataset.actions))
    poses = dataset.state[:, joints].astype(np.float64)
    poses /= ColumnStats(poses).scales()

    before, after = np.stack([timesteps - span, timesteps + span]).clip(*dataset.stretch_bounds(timesteps))
    way_in = poses - poses[before]
    way_out = poses[after] - poses
    length_in = np.linalg.norm(way_in, axis=1)
    length_out = np.linalg.norm(way_out, axis=1)
    way_back = (length_in + length_out - np.linalg.norm(way_in + way_out, axis=1)) / 2

    is_peak = way_back == sliding_window_view(np.pad(way_back, span), 2 * span + 1).max(axis=1)
    is_sharp = (way_in * way_out).sum(axis=1) < _MOST_COSINE * length_in * length_out
    found = timesteps[is_peak & is_sharp & (way_back > _LEAST_RETURN * length_in.mean())]
    clearance = round(_CLEAR_SECONDS * dataset.fps)
    n_near = np.searchsorted(gripper_events, found + clearance) - np.searchsorted(gripper_events, found - clearance)
    return np.asarray(found[n_near == 0])
