"""Detects input that differs from the training data. Certain faults are refused, and the others warn once."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .action_space import ActionSpace
from .cameras import CameraChecks, Fault, Image
from .column_stats import with_floor
from .guards import States
from .inputs import GOAL, Inputs, Refusal
from .spec import ASSUMED_FPS, Shown, Spec
from .units import beyond_reach, is_force, misfit, wrong_size

# A camera is frozen if its image stays the same for this long, while the robot moves further than it ever did
# during an unchanged image in training.
_FROZEN_SECONDS = 0.5
# A joint that reads exactly 0, while 0 is this share of its range away from all training values, is not being read.
_UNREAD_BEYOND = 0.25


class _NewestImage(NamedTuple):
    """A camera's latest image that differed from the one before, with its control step and state."""

    image: Image
    step: int
    state: NDArray[np.float32]


def travel(space: ActionSpace, ranges: NDArray[np.floating], moves: NDArray[np.floating]) -> NDArray[np.floating]:
    """The largest share of its range that a joint has crossed in `moves` (..., S). Idle joints count for little."""
    columns = list(space.drives.values()) or list(range(len(ranges)))
    spans = with_floor(ranges[columns], 0.25) if columns else 1
    return np.asarray((np.abs(moves[..., columns]) / spans).max(axis=-1, initial=0))


class Monitor:
    """With `force`, a refusal becomes a warning."""

    def __init__(self, spec: Spec, space: ActionSpace, warn: Callable[[str], None], force: bool) -> None:
        self.spec = spec
        self.space = space
        self.warn = warn
        self.force = force
        self.known = known = spec["demonstrated"]
        self._cameras = known and CameraChecks(spec["cameras"], known["first_views"], known["cameras"])
        self.ranges = np.subtract(known["highest"], known["lowest"]) if known else np.zeros(0)
        self._warned: set[str] = set()
        self._has_admitted = False
        self.reset()

    def reset(self) -> None:
        self._newest: dict[tuple[int, int], _NewestImage] = {}  # by robot and camera

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.warn(text)

    def travel(self, moves: States) -> NDArray[np.floating]:
        """Per robot. It is 1 if the demonstrated ranges are unknown."""
        return travel(self.space, self.ranges, moves) if self.ranges.size else np.ones(len(moves))

    def admit(self, inputs: Inputs) -> None:
        """Check an episode's first observation: wiring does not change later, and the scene is most familiar."""
        for robot, state in enumerate(inputs.state):
            if self.known and self._cameras:
                images = [stack[robot] for stack in inputs.images]
                self._refuse_or_warn([*self._state_faults(self.known, state), *self._cameras.at_the_start(images)])
        self._has_admitted = True

    def admit_state(self, state: NDArray[np.float32]) -> None:
        if self.known:
            self._refuse_or_warn(list(self._state_faults(self.known, state)))

    def _refuse_or_warn(self, faults: list[Fault]) -> None:
        if not self.force and (sure := [f"{key} {text}." for key, text, is_sure in faults if is_sure]):
            raise Refusal(
                f"{' '.join(sure)} The robot was not moved. If you are sure that the input is correct, pass force=True."
            )
        for key, text, _ in faults:
            self._warn_once(key, f"{key} {text}.")

    def _state_faults(self, known: Shown, state: NDArray[np.float32]) -> Iterator[Fault]:
        start = 0
        for vector, sizes in zip(self.spec["states"], known["sizes"], strict=True):
            key = vector["key"]
            names = vector["names"]
            columns = range(start, start + len(names))
            start = columns.stop
            values = np.array(state)[columns]
            low = np.array(known["lowest"])[columns]
            high = np.array(known["highest"])[columns]
            is_driven = np.isin(columns, list(self.space.drives.values()))
            # A force sensor's zero drifts. So may any other value that a robot reports besides its joints.
            may_drift = ~is_driven if is_driven.any() else np.array([is_force(key, name) for name in names])
            if may_drift.all():
                continue
            values = np.where(may_drift, values.clip(low, high), values)
            is_unread = (values == 0) & (np.maximum(low, -high) > _UNREAD_BEYOND * max(np.median(high - low), 1e-9))
            if fault := misfit(values, names, low, high, sizes):
                # An object may be anywhere. The robot's joints may not, unless a person took over and moved one.
                was_moved_by_hand = self._has_admitted and (beyond_reach(values, low, high) > 0).sum() == 1
                is_sure = bool((is_driven.any() and not was_moved_by_hand) or wrong_size(values, low, high, sizes))
                yield Fault(
                    key,
                    f"{fault}. Use the same units and joint order as the dataset, and start from a pose where its "
                    "episodes began",
                    is_sure,
                )
            elif (is_unread & is_driven).any():
                name = names[(is_unread & is_driven).argmax()]
                yield Fault(key, f"has exactly 0 in {name}: probably a sensor that is not being read yet")

    def camera_faults(self, inputs: Inputs, step: int) -> list[str]:
        """Per robot, a camera's fault, or empty text. `step` counts the episode's control steps."""
        faults = [""] * len(inputs.state)
        if not self._cameras:
            return faults
        for index, camera in enumerate(self.spec["cameras"]):
            if camera["key"].startswith(GOAL):
                continue
            for robot, state in enumerate(inputs.state):
                if fault := self._camera_fault(robot, index, inputs.images[index][robot], state, step):
                    faults[robot] = f"{camera['key']} {fault}."
                    self._warn_once(camera["key"], faults[robot])
        return faults

    def _camera_fault(self, robot: int, index: int, image: Image, state: NDArray[np.float32], step: int) -> str | None:
        assert self._cameras
        if fault := self._cameras.during_episode(index, image):
            return fault
        newest = self._newest.get((robot, index))
        if newest is None or not np.array_equal(image, newest.image):
            self._newest[robot, index] = _NewestImage(image.copy(), step, state)
            return None
        is_long = step - newest.step >= _FROZEN_SECONDS * (self.spec["fps"] or ASSUMED_FPS)
        is_far = travel(self.space, self.ranges, state - newest.state) > self._cameras.records[index]["still_travel"]
        return "is frozen: the robot moves, and its images stay the same. Reconnect it" if is_long and is_far else None
