"""Detects that somebody has prepared the next attempt, in a task whose end looks like its start."""

import numpy as np
from numpy.typing import NDArray

from .thumbnails import View, thumbnail

# As a share of a state column's range.
_MOVE = 0.03
# In levels of 255, in a cell of the thumbnail.
_VISIBLE_CHANGE = 30
_THUMBNAIL_SIDE = 24


class SceneWatch:
    """Compares a robot's observation with the one from when it stopped after its task."""

    def __init__(self, ranges: NDArray[np.floating], settling_steps: float) -> None:
        """`ranges` are those of the state's columns in the demonstrations."""
        # An idle column's range is only its noise.
        self._tolerance = _MOVE * np.maximum(ranges, np.median(ranges) / 4) if ranges.size else np.inf
        self._settling_steps = settling_steps
        self.clear()

    def clear(self) -> None:
        self._since: int | None = None
        self._state = np.zeros(0, np.float32)
        self._views: list[View] = []

    def sees_a_change(self, step: int, state: NDArray[np.float32], images: list[NDArray[np.uint8]]) -> bool:
        views = [thumbnail(image, _THUMBNAIL_SIDE) for image in images]
        self._since = step if self._since is None else self._since
        if step - self._since <= self._settling_steps:
            self._state = state
            self._views = views
            return False
        has_moved = (np.abs(state - self._state) > self._tolerance).any()
        changes = [np.abs(now - then).max() for now, then in zip(views, self._views, strict=True)]
        return bool(has_moved or max(changes, default=0) > _VISIBLE_CHANGE)
