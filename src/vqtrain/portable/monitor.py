"""Noticing input that cannot be what the policy was trained on. What is sure is refused; the rest is told once."""

from collections.abc import Callable, Iterator
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from . import sight
from .action_space import ActionSpace
from .inputs import GOAL, Refusal, Tick
from .spec import Shown, Spec
from .units import beyond_reach, misfit, wrong_size

# A camera is frozen if its frames stay the same for this long, while a joint crosses this share of its range.
_FROZEN_SECONDS, _FROZEN_TRAVEL = 1.0, 0.2
_TICKS_TIMED, _USUAL_RATE_FACTOR = 30, 1.5
# A joint that reads exactly 0, this share of its range away from all that it has read, is not being read.
_UNREAD_BEYOND = 0.25


class Monitor:
    """With `force`, a refusal becomes a warning."""

    def __init__(self, spec: Spec, space: ActionSpace, warn: Callable[[str], None], force: bool) -> None:
        self.spec, self.known, self.warn, self.force = spec, spec["demonstrated"], warn, force
        self._driven = set(space.drives.values())
        self._told: set[str] = set()
        self._has_admitted = False
        self.reset()

    def reset(self) -> None:
        self._times: list[float] = []
        # By robot and camera: its newest distinct frame, with the tick and the state at which it came.
        self._views: dict[tuple[int, str], tuple[NDArray[np.uint8], int, NDArray[np.float32]]] = {}

    def _tell(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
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
                    "rate",
                    f"The loop runs at {rate:.0f} ticks a second, but the policy was trained at {fps:g} fps, so a real "
                    f"robot would move at {rate / fps:.2g} times the demonstrated speed. Pace the loop by policy.fps.",
                )

    def admit(self, tick: Tick) -> None:
        """Check an episode's first observation: wiring does not change later, and the scene is most familiar."""
        for robot, state in enumerate(tick.state) if self.known else ():
            assert self.known
            frames = [stack[robot] for stack in tick.frames]
            faults = [*self._state_faults(self.known, state), *self._view_faults(self.known, frames)]
            if not self.force and (sure := [f"{key} {text}." for key, text, is_sure in faults if is_sure]):
                raise Refusal(f"{' '.join(sure)} The robot was not moved. If you know better, pass force=True.")
            for key, text, _ in faults:
                self._tell(f"{key} at the start", f"{key} {text}.")
        self._has_admitted = True

    def _state_faults(self, known: Shown, state: NDArray[np.float32]) -> Iterator[tuple[str, str, bool]]:
        start = 0
        for vector, sizes in zip(self.spec["states"], known["sizes"], strict=True):
            columns, start = range(start, start + len(vector["names"])), start + len(vector["names"])
            values, low, high = (np.array(own)[columns] for own in (state, known["lowest"], known["highest"]))
            is_robots = bool(self._driven.intersection(columns))
            is_unread = (values == 0) & (np.maximum(low, -high) > _UNREAD_BEYOND * max(np.median(high - low), 1e-9))
            if fault := misfit(values, vector["names"], low, high, sizes):
                # A thing may lie anywhere today. The robot's joints may not, unless a person took over and led one.
                was_led = self._has_admitted and (beyond_reach(values, low, high) > 0).sum() == 1
                is_sure = (is_robots and not was_led) or bool(wrong_size(values, low, high, sizes))
                yield vector["key"], f"{fault}. Give it as the dataset has it, from where episodes began", is_sure
            elif is_robots and is_unread.any():
                name = vector["names"][is_unread.argmax()]
                yield vector["key"], f"has exactly 0 in {name}: probably a sensor that is not being read yet", True

    def _view_faults(self, known: Shown, frames: list[NDArray[np.uint8]]) -> Iterator[tuple[str, str, bool]]:
        cameras = self.spec["cameras"]
        usual = {c["key"]: sight.as_view(view) for c, view in zip(cameras, known["first_views"], strict=True)}
        views = {key: sight.thumbnail(frame, len(usual[key])) for key, frame in zip(usual, frames, strict=True)}
        are_swapped = {key: sight.colours_say(view, usual[key]) for key, view in views.items()}
        for camera, frame in zip(cameras, frames, strict=True):
            key = camera["key"]
            others = {other: v for other, v in usual.items() if other.removeprefix(GOAL) != key.removeprefix(GOAL)}
            if _is_black(frame) and usual[key].max() > 2 * sight.BLACK_BELOW:
                yield key, "is black. Check that the camera is on and uncovered", True
            elif are_swapped[key]:
                # A moving camera may see nothing but a new cloth, while the others show that the colours are right.
                is_sure = camera["mount"] != "moving" or False not in are_swapped.values()
                yield key, "has its red and blue swapped: probably BGR, as OpenCV gives it. Convert it to RGB", is_sure
            elif cause := sight.other_cause(views[key], usual[key], others):
                yield key, cause, True

    def dead_cameras(self, tick: Tick, number: int) -> list[str]:
        """Per robot, what is wrong with a camera's signal, or empty text. `number` counts the episode's ticks."""
        faults = [""] * len(tick.state)
        for place, camera in enumerate(self.spec["cameras"]) if self.known else ():
            for robot, state in enumerate(tick.state) if not camera["key"].startswith(GOAL) else ():
                if fault := self._signal_fault(robot, place, tick.frames[place][robot], state, number):
                    faults[robot] = f"{camera['key']} {fault}"
                    self._tell(f"{camera['key']}'s signal", faults[robot])
        return faults

    def _signal_fault(
        self, robot: int, place: int, frame: NDArray[np.uint8], state: NDArray[np.float32], number: int
    ) -> str:
        assert self.known
        key, was_lit = (
            (robot, self.spec["cameras"][place]["key"]),
            max(self.known["first_views"][place]) > sight.BLACK_BELOW,
        )
        if _is_black(frame):
            return "is black. Check that the camera is on and uncovered." * was_lit
        if key not in self._views or not np.array_equal(frame, self._views[key][0]):
            self._views[key] = frame.copy(), number, state
        elif number - self._views[key][1] >= _FROZEN_SECONDS * (self.spec["fps"] or 30):
            ranges = np.subtract(self.known["highest"], self.known["lowest"])
            if ((np.abs(state - self._views[key][2]) > _FROZEN_TRAVEL * ranges) & (ranges > 0)).any():
                return "is frozen: the robot moves, and its frames stay the same. Reconnect it."
        return ""


def _is_black(frame: NDArray[np.uint8]) -> bool:
    return bool(frame.max() < sight.BLACK_BELOW)
