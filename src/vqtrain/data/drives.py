"""Which action moves which state column, and how: a small model of the robot, fitted to its recordings."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.anchors import find_targets
from vqtrain.data.dataset import Dataset

# How well a column's movement must follow an action for that action to count as its velocity.
_LEAST_CORRELATION = 0.6
_ROWS_COMPARED = 20_000


class Drive(NamedTuple):
    """In a tick, the state column moves by `gain` times the action, or times its gap to a position target."""

    action: int
    state: int
    gain: float
    is_position: bool


def find_drives(dataset: Dataset, rows: NDArray[np.int64]) -> list[Drive]:
    """At most one for each action and each state column."""
    targets = find_targets(dataset, rows)
    rows = np.setdiff1d(rows, [episode[-1] for episode in dataset.episodes.values()])
    rows = rows[:: len(rows) // _ROWS_COMPARED + 1]
    if not (len(rows) and dataset.state.size):
        return []
    state, actions = dataset.state[rows].astype(np.float64), dataset.actions[rows].astype(np.float64)
    moves = dataset.state[rows + 1] - state
    moves -= moves.mean(axis=0)
    drives: dict[int, Drive] = {}
    for action, target in sorted(enumerate(targets), key=lambda pair: pair[1] is None):
        push = actions[:, action] - (0 if target is None else state[:, target])
        push -= push.mean()
        slopes = push @ moves / max(float(push @ push), 1e-30)
        if target is not None:
            # An action that equals the state was copied from it, and tells nothing of the lag.
            gain = min(slopes[target], 1) if slopes[target] > 0.02 else 1
            drives.setdefault(target, Drive(action, target, float(gain), is_position=True))
            continue
        correlations = np.abs(slopes) * push.std() / np.maximum(moves.std(axis=0), 1e-30)
        if correlations[column := int(correlations.argmax())] > _LEAST_CORRELATION:
            drives.setdefault(column, Drive(action, column, float(slopes[column]), is_position=False))
    return sorted(drives.values())
