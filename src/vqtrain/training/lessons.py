"""What a run teaches beyond repeating each row: where to spend its samples, the way back, and where to look."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.policy.heads import N_OUTLINE_STEPS
from vqtrain.training.plan import RunPlan

# Of a push, the share that a robot under velocity control should undo within one chunk.
_UNDONE_SHARE = 0.7


def rows_of_an_epoch(plan: RunPlan) -> NDArray[np.int64]:
    episodes = [plan.active_rows(episode) for episode in plan.split.training]
    starts = [rows[: len(rows) // 5] for rows in episodes] * (plan.config.dataset.start_repeats - 1)
    return np.concatenate([np.arange(rows.start, rows.stop) for rows in episodes + starts])


def is_the_robots(plan: RunPlan) -> NDArray[np.bool_]:
    """Per state column, whether it belongs to a vector that the actions move. An object's place is not pushed."""
    mask, driven = np.zeros(len(plan.features.state_names), bool), {drive.state for drive in plan.drives}
    for vector in plan.features.states:
        columns = plan.features.state_columns(vector.key)
        mask[columns] = bool(driven.intersection(columns))
    return mask


def outlines(plan: RunPlan) -> NDArray[np.float32]:
    """(episodes, N_OUTLINE_STEPS, S): each episode's states at even steps, against those of its task's others."""
    dataset, shares = plan.split.dataset, np.linspace(0, 1, N_OUTLINE_STEPS + 1)[1:]
    ends = np.array([(rows[0], rows[-1]) for rows in map(plan.active_rows, dataset.episodes)])
    outlines = dataset.state[(ends[:, :1] + shares * np.diff(ends)).astype(int)].astype(np.float64)
    numbers, scaled = list(dataset.episodes), np.zeros(outlines.shape, np.float32)
    for episodes in dataset.episodes_by_task.values() if plan.features.takes_task else [numbers]:
        own = np.isin(numbers, episodes)
        if len(known := outlines[own & np.isin(numbers, plan.split.training)]):
            # The second term keeps a step at which all episodes agree from magnifying noise.
            spread = known.std(axis=0) + 0.1 * known.std(axis=(0, 1)) + 1e-6 * np.abs(known).max(axis=(0, 1)) + 1e-12
            scaled[own] = (outlines[own] - known.mean(axis=0)) / spread
    return scaled


def ways_back(plan: RunPlan) -> NDArray[np.float32]:
    """(S, A): by how much to change each velocity for a push of the state. A position target leads back as it is."""
    changes = np.zeros((len(plan.features.state_names), len(plan.features.action_names)), np.float32)
    for drive in plan.drives:
        if not drive.is_position:
            changes[drive.state, drive.action] = -_UNDONE_SHARE / (drive.gain * plan.config.policy.action_chunk_size)
    return changes
