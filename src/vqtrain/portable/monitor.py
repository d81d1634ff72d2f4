"""Noticing input that cannot be what the policy was trained on. Each kind of fault is told once for each key."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .inputs import GOAL, Spec, Tick
from .units import likely_mix_up

# A state's size may differ by this factor from any that was demonstrated.
_USUAL_FACTOR = 4
# In levels of 255.
BLACK_BELOW, _SAME_VIEW_BELOW = 10, 5
_GRID = 4
# A camera is frozen if its frames stay the same for this long, while a joint crosses this share of its range.
_FROZEN_SECONDS, _FROZEN_TRAVEL = 1.0, 0.2
_TICKS_TIMED, _USUAL_RATE_FACTOR = 30, 1.5


def thumbnail(frame: NDArray[np.uint8]) -> NDArray[np.float64]:
    """A frame (H, W, 3) of any resolution, as the mean colours of a coarse grid (cells, 3)."""
    rows, columns = (((np.arange(8 * _GRID) + 0.5) * side / (8 * _GRID)).astype(int) for side in frame.shape[:2])
    cells: NDArray[np.float64] = frame[rows[:, None], columns].reshape(_GRID, 8, _GRID, 8, 3).mean(axis=(1, 3))
    return cells.reshape(-1, 3)


class Monitor:
    """Watches the first robot of a batch."""

    def __init__(self, spec: Spec, warn: Callable[[str], None]) -> None:
        self.spec, self.known, self.warn = spec, spec["demonstrated"], warn
        self._told: set[tuple[str, str]] = set()
        self.reset()

    def reset(self) -> None:
        self._is_first = True
        self._times: list[float] = []
        # By camera: its newest distinct frame, with the tick and the state at which it came.
        self._views: dict[str, tuple[NDArray[np.uint8], int, NDArray[np.float32]]] = {}

    def _tell(self, key: str, kind: str, text: str) -> None:
        if (key, kind) not in self._told:
            self._told.add((key, kind))
            self.warn(text)

    def time_tick(self) -> None:
        fps = self.spec["fps"]
        if not (self.known and fps) or len(self._times) > _TICKS_TIMED:
            return
        self._times.append(monotonic())
        if len(self._times) > _TICKS_TIMED:
            rate = 1 / max(float(np.median(np.diff(self._times))), 1e-9)
            if not 1 / _USUAL_RATE_FACTOR < rate / fps < _USUAL_RATE_FACTOR:
                self._tell(
                    "",
                    "rate",
                    f"The loop runs at {rate:.0f} ticks a second, but the policy was trained at {fps:g} fps, so a real "
                    f"robot would move at {rate / fps:.2g} times the demonstrated speed. Pace the loop by policy.fps.",
                )

    def inspect(self, tick: Tick, number: int) -> None:
        """Look at the observation that a plan starts from. `number` counts the episode's ticks."""
        if not self.known:
            return
        state, frames = tick.state[0], [stack[0] for stack in tick.frames]
        # Units and wiring do not change within an episode, and at its start the scene is most like the data's.
        if self._is_first:
            self._check_units(state)
            self._check_views(frames)
        self._is_first = False
        for camera, frame, view in zip(self.spec["cameras"], frames, self.known["first_views"], strict=True):
            if not camera["key"].startswith(GOAL):
                self._check_signal(camera["key"], frame, max(view) > BLACK_BELOW, state, number)

    def _check_units(self, state: NDArray[np.float32]) -> None:
        ends = np.cumsum([len(vector["names"]) for vector in self.spec["states"]], dtype=int)
        columns: list[Any] = [np.split(np.array(v), ends) for v in (state, self.known["lowest"], self.known["highest"])]
        for vector, sizes, values, low, high in zip(self.spec["states"], self.known["sizes"], *columns, strict=False):
            key, size, (smallest, usual, largest) = vector["key"], float(np.linalg.norm(values)), sizes
            # A joint that hardly moved may well rest elsewhere today, so it gets the room of its fellows.
            excess = np.maximum(low - values, values - high) - np.maximum(high - low, np.median(high - low))
            if size > _USUAL_FACTOR * largest > 0 or size * _USUAL_FACTOR < smallest > usual / _USUAL_FACTOR:
                cause = (
                    likely_mix_up(np.abs(values).max(), np.abs([low, high]).max())
                    if size
                    else "a sensor that is not being read"
                )
                what = f"is about {size / max(usual, 1e-12):.3g} times as large as in training: probably {cause}"
            elif excess.max() > 0 and (high > low).any():
                worst = excess.argmax()
                what = (
                    f"has {values[worst]:g} in {vector['names'][worst]}, which went from {low[worst]:g} to "
                    f"{high[worst]:g} in training: probably other units, another calibration or another joint order"
                )
            else:
                continue
            self._tell(key, "units", f"{key} {what}. Give it as the dataset has it.")

    def _check_views(self, frames: list[NDArray[np.uint8]]) -> None:
        keys = [camera["key"] for camera in self.spec["cameras"]]
        known = dict(zip(keys, (np.reshape(view, (-1, 3)) for view in self.known["first_views"]), strict=True))
        for key, frame in zip(keys, frames, strict=True):
            if frame.max() < BLACK_BELOW:
                continue
            view = thumbnail(frame)
            own = _unlikeness(view, known[key])
            causes = {
                "has its red and blue swapped: probably BGR, as OpenCV gives it. Convert it to RGB": known[key][:, ::-1]
            } | {
                f"shows what {other} showed in training: the cameras are probably swapped": known[other]
                for other in keys
                if other.removeprefix(GOAL) != key.removeprefix(GOAL)
            }
            cause = min(causes, key=lambda text: _unlikeness(view, causes[text]))
            if own > _SAME_VIEW_BELOW and _unlikeness(view, causes[cause]) < own / 2:
                self._tell(key, "view", f"{key} {cause}.")

    def _check_signal(
        self, key: str, frame: NDArray[np.uint8], was_lit: bool, state: NDArray[np.float32], number: int
    ) -> None:
        if frame.max() < BLACK_BELOW:
            if was_lit:
                self._tell(key, "signal", f"{key} is black. Check that the camera is on and uncovered.")
        elif key not in self._views or not np.array_equal(frame, self._views[key][0]):
            self._views[key] = frame.copy(), number, state
        elif number - self._views[key][1] >= _FROZEN_SECONDS * (self.spec["fps"] or 30):
            ranges = np.subtract(self.known["highest"], self.known["lowest"])
            if ((np.abs(state - self._views[key][2]) > _FROZEN_TRAVEL * ranges) & (ranges > 0)).any():
                self._tell(
                    key, "signal", f"{key} is frozen: the robot moves, and its frames stay the same. Reconnect it."
                )


def _unlikeness(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """In levels of 255, whatever the brightness."""
    difference = first - second
    return float(np.abs(difference - difference.mean()).mean())
