"""A speed limit for each part of the task: where the demonstrations all move slowly, so does the policy."""

import numpy as np
from numpy.typing import NDArray

from .packing import unpack
from .spec import Motion

Values = NDArray[np.float32]

# A limit applies only where this many episodes pass nearby, in about the same direction.
N_WITNESSES = 5
# The radius and the speeds are in units of each joint's largest step.
_RADIUS = 6.0
_LEAST_COSINE = 0.7
_MARGIN = 1.5
_FLOOR = 0.015


class LocalSpeed:
    def __init__(self, motion: Motion) -> None:
        self._columns = motion["columns"]
        self._units = np.array(motion["units"], np.float32)
        self._tasks = np.array(motion["tasks"])
        samples = unpack(motion["samples"])
        self._shape = samples.shape[:2]
        samples = samples.reshape(-1, samples.shape[-1])
        width = len(self._columns)
        self._poses = samples[:, :width].T.copy()
        self._directions = samples[:, width:-1].T.copy()
        self._speeds = samples[:, -1].reshape(self._shape)
        self._squares = np.square(self._poses).sum(axis=0)

    def limited(self, wanted: Values, previous: Values, tasks: NDArray[np.int64]) -> Values:
        """The actions `wanted` (B, A), shortened towards `previous` where they exceed the local limit."""
        pose = previous[:, self._columns] / self._units
        step = wanted[:, self._columns] / self._units - pose
        speed = np.linalg.norm(step, axis=1, keepdims=True)
        limit = _FLOOR + _MARGIN * self._fastest_nearby(pose, step / (speed + 1e-12), tasks)[:, None]
        slowed = wanted.copy()
        slowed[:, self._columns] = (pose + step * np.minimum(1, limit / (speed + 1e-12))) * self._units
        return np.where(speed > limit, slowed, wanted)

    def _fastest_nearby(self, pose: Values, direction: Values, tasks: NDArray[np.int64]) -> Values:
        """Each episode counts once, by its nearest sample. Otherwise slow parts, with more samples, would dominate."""
        squares = self._squares - 2 * pose @ self._poses + np.square(pose).sum(axis=1, keepdims=True)
        squares[direction @ self._directions < _LEAST_COSINE] = np.inf
        squares = squares.reshape(-1, *self._shape)
        speeds = self._speeds[np.arange(len(self._tasks)), squares.argmin(axis=2)]
        is_same_task = (self._tasks == tasks[:, None]) | (tasks[:, None] == 0)
        distances = np.where(is_same_task, squares.min(axis=2), np.inf)
        nearest = distances.argsort(axis=1)[:, :N_WITNESSES]
        is_near = np.take_along_axis(distances, nearest, axis=1) < _RADIUS**2
        return np.asarray(np.where(is_near, np.take_along_axis(speeds, nearest, axis=1), np.inf).max(axis=1))
