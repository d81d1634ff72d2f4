"""Whether the demonstrations show a task that needs a memory.

Other tasks do better without one, because a policy that can identify an episode by its history memorizes it.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset, Split
from vqtrain.learning.alignment import N_STAGES, stage_timesteps
from vqtrain.learning.grasps import possible_grippers
from vqtrain.learning.pauses import leading_pauses
from vqtrain.learning.waits import has_timed_waits
from vqtrain.runtime.column_stats import ColumnStats

Floats = NDArray[np.float64]

_MIN_EPISODES = 3
_MAX_EPISODES = 100
# Tasks often end where they began, which needs no memory. So the last stages are ignored.
_N_LAST_STAGES = 8
# All distances are in standard deviations of the state's columns, and are the maximum over those columns.
_SAME_STATE = 0.25
_AWAY = 0.5
_OTHER_FUTURE = 1.0
_FUTURE_STAGES = 6
_MAJORITY = 0.75
# A later pose needs memory if it varies this much, and an early state explains this much more of it than a recent one.
_MIN_SPREAD = 0.15
_MIN_GAIN = 0.6
_MIN_EPISODES_TO_RECALL = 8
_LASTING_STAGES = 6
_RIDGE = 0.003


def why_memory_is_needed(split: Split) -> str | None:
    """The reason in words, or None."""
    dataset = split.dataset
    training = set(split.training)
    if not dataset.present_state.shape[1]:
        return None
    if has_timed_waits(dataset.as_recorded):
        return "the demonstrations have a wait that always lasts the same time"
    for of_task in dataset.episodes_by_task.values():
        episodes = [episode for episode in of_task if episode in training and dataset.is_whole(episode)]
        if len(episodes) < _MIN_EPISODES:
            continue
        spans = [dataset.episodes[episode] for episode in episodes[:: len(episodes) // _MAX_EPISODES + 1]]
        states = _scaled(dataset, stage_timesteps(dataset, _without_rests(dataset, spans)))
        robot = list(dataset.space.drives.values()) or list(range(states.shape[2]))
        arm = list(dataset.space.arm_joints(possible_grippers(dataset)).values()) or robot
        if _revisits(states, robot) >= _MAJORITY:
            return "the robot returns to the same state and then does something different"
        if _recall_gain(states, arm) >= _MIN_GAIN:
            return "the robot's next move depends on an earlier state"
    return None


def _without_rests(dataset: Dataset, spans: list[range]) -> list[NDArray[np.int64]]:
    before = leading_pauses(dataset, spans)
    after = leading_pauses(dataset, [span[::-1] for span in spans])
    return [np.array(span[a : max(a + 1, len(span) - b)]) for span, a, b in zip(spans, before, after, strict=True)]


def _scaled(dataset: Dataset, timesteps: NDArray[np.int64]) -> Floats:
    """The states (episodes, stages, S). A joint that hardly moves counts for little."""
    states = dataset.present_state[timesteps].astype(np.float64)
    return np.asarray(states / ColumnStats(states).scales(floor=0.5))


def _revisits(states: Floats, robot: list[int]) -> float:
    """The largest share of episodes in which two stages have the same state but different futures."""
    n_stages = N_STAGES - _N_LAST_STAGES
    now = states[:, :n_stages]
    later = states[:, _FUTURE_STAGES : n_stages + _FUTURE_STAGES][..., robot]
    best = 0.0
    for stage in range(n_stages):
        distances = np.abs(now[:, stage:] - now[:, stage, None]).max(axis=2)
        is_back = (distances < _SAME_STATE) & (np.maximum.accumulate(distances, axis=1) > _AWAY)
        diverges = np.abs(later[:, stage:] - later[:, stage, None]).max(axis=2) > _OTHER_FUTURE
        best = max(best, float((is_back & diverges).any(axis=1).mean()))
    return best


def _recall_gain(states: Floats, robot: list[int]) -> float:
    """The largest gain in explained variance of a pose, from using an early state instead of a more recent one."""
    if len(states) < _MIN_EPISODES_TO_RECALL:
        return 0.0
    centred = (states - states.mean(axis=0))[:, : N_STAGES - _N_LAST_STAGES]
    poses = centred[..., robot]
    variances = np.square(poses).mean(axis=0).sum(axis=1)
    explained = np.zeros((poses.shape[1], poses.shape[1]))  # (input stage, predicted stage)
    for stage, inputs in enumerate(centred.swapaxes(0, 1)):
        # Ridge regression, with leave-one-out errors over the episodes.
        gram = inputs.T @ inputs + _RIDGE * len(states) * np.eye(inputs.shape[1])
        hat = inputs @ np.linalg.solve(gram, inputs.T) + 1 / len(states)
        errors = (poses - np.tensordot(hat, poses, axes=1)) / (1 - hat.diagonal())[:, None, None]
        explained[stage] = (1 - np.square(errors).mean(axis=0).sum(axis=1) / (variances + 1e-12)).clip(min=0)
    # Both must last for several stages, to rule out chance.
    windows = sliding_window_view(explained, _LASTING_STAGES, axis=0)
    known = windows.min(axis=2)
    still_known = windows.max(axis=2)
    forgotten = np.triu(np.maximum.accumulate(known, axis=0) - still_known, _LASTING_STAGES)
    return float(forgotten[:, variances > _MIN_SPREAD**2].max(initial=0))
