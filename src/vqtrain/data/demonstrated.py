"""Summing up the demonstrations for the policy that will carry their limits."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Demonstrated
from vqtrain.data.anchors import find_targets, own_columns
from vqtrain.data.dataset import Dataset, Split
from vqtrain.portable.monitor import thumbnail

# Not the very largest step, or one glitch would lift the limit.
_STEP_QUANTILE = 0.999
_EPISODES_VIEWED = 50
# An idle joint sits within this share of the moving joints' range of its target.
_IDLE_GAP = 0.1


def _despiked(actions: NDArray[np.float32]) -> NDArray[np.float32]:
    """The median of each three rows, which takes out a lone glitch and leaves a movement as fast as it was."""
    padded = np.concatenate([actions[:1], actions, actions[-1:]])
    return np.asarray(np.median([padded[:-2], actions, padded[2:]], axis=0))


def _followed(dataset: Dataset, rows: NDArray[np.int64], anchors: list[int | None]) -> list[int | None]:
    """Per action, the state column that follows it. That an idle joint does shows only beside those that move."""
    state, actions, own = dataset.present_state[rows], dataset.actions[rows], own_columns(dataset)
    followed = [found if a is None else a for a, found in zip(anchors, find_targets(dataset, rows), strict=True)]
    if moving := [action for action, column in enumerate(own) if followed[action] == column]:
        near = _IDLE_GAP * np.median(np.ptp(actions[:, moving], axis=0))
        for action, (column, values) in enumerate(zip(own, actions.T, strict=True)):
            is_free = followed[action] is None and column < state.shape[1] and column not in followed
            if is_free and len(np.unique(values)) not in (2, 3) and np.abs(values - state[:, column]).max() < near:
                followed[action] = column
    return followed


def sum_up(split: Split, anchors: list[int | None]) -> Demonstrated:
    dataset, rows = split.dataset, split.training_rows
    state, actions = dataset.state[rows], dataset.actions[rows]
    starts = np.array([dataset.episodes[episode].start for episode in split.training])
    followed = _followed(dataset, rows, anchors)
    steps = np.concatenate(
        [np.abs(np.diff(_despiked(dataset.actions[dataset.episodes[e]]), axis=0)) for e in split.training]
    )
    own_steps = {
        action: float(np.quantile(moves[moves > 0], _STEP_QUANTILE))
        for action, moves in enumerate(steps.T)
        if followed[action] is not None and moves.any()
    }
    # A joint that never moved may have to be brought to its place, as slowly as the slowest of the others.
    slowest = min(own_steps.values(), default=None)
    largest_steps = [None if column is None else own_steps.get(n, slowest) for n, column in enumerate(followed)]
    # A robot that kept up perfectly while it was led may trail by a few steps on its own.
    largest_gaps = [
        None if column is None else float(np.abs(action - state[:, column]).max()) + 2 * (step or 0)
        for action, column, step in zip(actions.T, followed, largest_steps, strict=True)
    ]
    vectors = np.split(state, np.cumsum([vector.width for vector in dataset.state_vectors], dtype=int), axis=1)[:-1]
    first_frames = dataset.frames_at(starts[:: len(starts) // _EPISODES_VIEWED + 1])
    return Demonstrated(
        followed,
        largest_steps,
        largest_gaps,
        lowest=state.min(axis=0).tolist(),
        highest=state.max(axis=0).tolist(),
        sizes=[np.quantile(np.linalg.norm(vector, axis=1), [0, 0.5, 1]).tolist() for vector in vectors],
        first_views=[
            np.median([thumbnail(f) for f in frames], axis=0).astype(int).ravel().tolist() for frames in first_frames
        ],
    )
