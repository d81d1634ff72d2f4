"""Summing up the demonstrations for the policy that will carry their limits."""

import numpy as np

from vqtrain.config.features import Demonstrated
from vqtrain.data.anchors import find_targets
from vqtrain.data.dataset import Split
from vqtrain.portable.monitor import thumbnail

# Not the very largest step, or one glitch would lift the limit.
_STEP_QUANTILE = 0.999
_EPISODES_VIEWED = 50


def sum_up(split: Split, anchors: list[int | None]) -> Demonstrated:
    dataset, rows = split.dataset, split.training_rows
    state, actions = dataset.state[rows], dataset.actions[rows]
    starts = np.array([dataset.episodes[episode].start for episode in split.training])
    steps = np.abs(np.diff(actions, axis=0))[~np.isin(rows[1:], starts)]
    followed = [
        found if anchor is None else anchor for anchor, found in zip(anchors, find_targets(dataset, rows), strict=True)
    ]
    largest_steps: list[float | None] = []
    largest_gaps: list[float | None] = []
    for action, column in enumerate(followed):
        moves = steps[:, action][steps[:, action] > 0]
        largest_steps.append(None if column is None or not moves.size else float(np.quantile(moves, _STEP_QUANTILE)))
        gap = None if column is None else np.abs(actions[:, action] - state[:, column]).max()
        # A robot that kept up perfectly while it was led may trail by a few steps on its own.
        largest_gaps.append(None if gap is None else float(gap) + 2 * (largest_steps[-1] or 0))
    vectors = np.split(state, np.cumsum([vector.width for vector in dataset.state_vectors], dtype=int), axis=1)[:-1]
    first_frames = dataset.frames.take(starts[:: len(starts) // _EPISODES_VIEWED + 1])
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
