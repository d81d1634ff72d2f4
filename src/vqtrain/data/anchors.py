"""Finding the action columns that are targets for a state column, as a position command is for its joint."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.policy import PolicyConfig
from vqtrain.data.dataset import Dataset
from vqtrain.errors import UsageError

# A target is this much closer to its state column than to its own median.
_LARGEST_GAP = 0.7
# Two joints can move alike. Then the action's namesake, or else the column in its place, may be this much further.
_ALLOWANCE = 3
_ROWS_COMPARED = 20_000


def own_columns(dataset: Dataset) -> list[int]:
    """Per action column, the state column of the same name, or else its own place, where there may be none."""
    states = [name for vector in dataset.state_vectors for name in vector.names]
    actions = [name for vector in dataset.action_vectors for name in vector.names]
    return [states.index(name) if name in states else place for place, name in enumerate(actions)]


def find_targets(dataset: Dataset, rows: NDArray[np.int64]) -> list[int | None]:
    """Per action column, the state column that follows it closely, if one does."""
    rows = rows[:: len(rows) // _ROWS_COMPARED + 1]
    state, actions = dataset.present_state[rows].astype(np.float64), dataset.actions[rows].astype(np.float64)
    targets: list[int | None] = []
    for own, action in zip(own_columns(dataset), actions.T, strict=True):
        gaps = np.abs(state - action[:, None]).mean(axis=0)
        gaps[gaps >= _LARGEST_GAP * np.abs(action - np.median(action)).mean()] = np.inf
        gaps[own : own + 1] /= _ALLOWANCE
        # A switch, such as a gripper that is open or shut, is best predicted as it is.
        follows = np.isfinite(gaps).any() and len(np.unique(action)) > 3
        targets.append(int(gaps.argmin()) if follows else None)
    return targets


def choose_anchors(config: PolicyConfig, dataset: Dataset, rows: NDArray[np.int64]) -> list[int | None]:
    asked, n_actions, n_states = config.relative_actions, dataset.actions.shape[1], dataset.state.shape[1]
    if isinstance(asked, str):
        return find_targets(dataset, rows) if asked == "auto" else [None] * n_actions
    if len(asked) != n_actions or any(column is not None and column >= n_states for column in asked):
        raise UsageError(
            f"--policy.relative_actions needs {n_actions} entries, each null or a state column below {n_states}, "
            f"but is {asked}. Or pass auto or none."
        )
    return asked
