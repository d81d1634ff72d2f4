"""Samples of how fast the demonstrations moved, and where, for the speed limit in `runtime/local_speed.py`."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Motion
from vqtrain.data.dataset import Split
from vqtrain.runtime.column_stats import with_floor
from vqtrain.runtime.local_speed import N_WITNESSES
from vqtrain.runtime.packing import pack

_SAMPLES_PER_EPISODE = 64
_MAX_EPISODES = 32
_MAX_TASKS = 20
# Speeds are measured over this interval, which averages out tremor.
_STRIDE_SECONDS = 0.1
# A sample covers this many strides before and after it, so that the policy may start moving as early as a person did.
_STRIDES_BEFORE = 2
_STRIDES_AFTER = 4
# Only deliberate motion sets a limit: its distance is at least this share of its path.
_MIN_STRAIGHTNESS = 0.8
# The unit of a joint that barely moves, as a share of the median joint's largest step.
_MIN_UNIT = 0.3


def sample_motion(split: Split) -> Motion | None:
    """None if the robot has no position targets, or if there are too few episodes to set a limit."""
    dataset = split.dataset.as_recorded
    endless = {column for rotation in dataset.space.rotations if rotation.is_endless for column in rotation.columns}
    steps = {
        n: joint.largest_step for n, joint in enumerate(dataset.space.joints) if joint.largest_step and n not in endless
    }
    by_task = list(dataset.episodes_by_task.items())[:_MAX_TASKS]
    n_each = max(N_WITNESSES + 1, _MAX_EPISODES // len(by_task))
    tasks: dict[int, int] = {}
    for task, episodes in by_task:
        whole = [episode for episode in episodes if episode in split.training and dataset.is_whole(episode)]
        tasks |= dict.fromkeys(whole[:: (len(whole) - 1) // n_each + 1 or 1], task)
    if not steps or len(tasks) < N_WITNESSES:
        return None
    units = np.array(list(steps.values()))
    units = with_floor(units, _MIN_UNIT)
    stride = max(1, round(_STRIDE_SECONDS * dataset.fps))
    samples = [_samples(dataset.actions[dataset.episodes[e]][:, list(steps)] / units, stride) for e in tasks]
    return Motion(list(steps), units.tolist(), list(tasks.values()), pack(np.array(samples, np.float32)))


def _samples(path: NDArray[np.float64], stride: int) -> NDArray[np.float64]:
    """Each sample is a pose, its direction of motion (or zeros), and the highest nearby speed in that direction."""
    timesteps = np.linspace(0, len(path) - 1, _SAMPLES_PER_EPISODE).round().astype(int)
    # The samples of a long episode are far apart, so each must also cover the path to the next one.
    n_between = len(path) // (_SAMPLES_PER_EPISODE * stride)
    strides = np.arange(-_STRIDES_BEFORE - n_between, _STRIDES_AFTER + n_between + 1)
    moves = np.diff(path[(timesteps[:, None] + stride * strides).clip(0, len(path) - 1)], axis=1)
    near = moves[:, n_between : n_between + 2 * _STRIDES_BEFORE]
    distances = np.linalg.norm(near.sum(axis=1), axis=1, keepdims=True)
    is_deliberate = distances > _MIN_STRAIGHTNESS * np.linalg.norm(near, axis=2).sum(axis=1, keepdims=True)
    directions = is_deliberate * near.sum(axis=1) / (distances + 1e-12)
    is_onward = (moves @ directions[..., None])[..., 0] > 0
    speeds = (np.linalg.norm(moves, axis=2) * is_onward).max(axis=1, keepdims=True) / stride
    return np.hstack([path[timesteps], directions, speeds])
