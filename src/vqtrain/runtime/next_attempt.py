"""Detects that somebody has prepared the next attempt, in a task whose end looks like its start."""

import numpy as np
from numpy.typing import NDArray

from .column_stats import with_floor
from .thumbnails import View, thumbnail

# As a share of a state column's range.
_MOVE = 0.03
# In levels of 255, in a cell of the thumbnail. A moved object changes at least two: where it was, and where it is.
_VISIBLE_CHANGE = 30
_FEWEST_CELLS = 2
_THUMBNAIL_SIDE = 24


def _differ(views: list[View], others: list[View]) -> bool:
    for view, other in zip(views, others, strict=True):
        exposure = np.median((view + 1) / (other + 1), axis=(0, 1))
        if (np.abs(view - exposure * other).max(axis=-1) > _VISIBLE_CHANGE).sum() >= _FEWEST_CELLS:
            return True
    return False


class SceneWatch:
    """Compares a robot's observation with the one from when it stopped after its task.

    The robot will move again, so a change counts only once the scene is steady: no hand is in it, and no shadow.
    """

    def __init__(self, ranges: NDArray[np.floating], settling_steps: float) -> None:
        """`ranges` are those of the state's columns in the demonstrations."""
        self._tolerance = _MOVE * with_floor(ranges, 0.25) if ranges.size else np.inf
        self._settling_steps = settling_steps
        self.clear()

    def clear(self) -> None:
        self._since: int | None = None
        self._is_settling = True
        self._state = np.zeros(0, np.float32)
        self._views: list[View] = []
        self._steady_views: list[View] = []
        self._steady_since = 0

    def end_settling(self) -> None:
        """Keep the last observation as the reference, because the next one may already show the next attempt."""
        self._is_settling = self._since is None

    def sees_a_change(self, step: int, state: NDArray[np.float32], images: list[NDArray[np.uint8]]) -> bool:
        views = [thumbnail(image, _THUMBNAIL_SIDE) for image in images]
        self._since = step if self._since is None else self._since
        if self._is_settling and step - self._since <= self._settling_steps:
            self._state = state
            self._steady_since = self._since
            self._views = self._steady_views = views
            return False
        if _differ(views, self._steady_views):
            self._steady_views = views
            self._steady_since = step
        has_moved = (np.abs(state - self._state) > self._tolerance).any()
        is_steady = step - self._steady_since >= self._settling_steps
        return bool(is_steady and (has_moved or _differ(views, self._views)))
