"""Safety limits between a predicted chunk and the motors. All values are in the `ActionSpace`'s encoding."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from .action_space import ActionSpace
from .local_speed import LocalSpeed
from .spec import Spec

Actions = NDArray[np.float32]
States = NDArray[np.float32]

# By what share actions and poses may exceed the demonstrated range, and speeds the demonstrated speed.
RANGE_MARGIN = 0.05
SPEED_MARGIN = 0.25
# A reading this many times as large as any demonstrated target is a glitch or has other units, so it is not a pose.
_IMPLAUSIBLE_FACTOR = 4
_MOTIONS = re.compile(
    r"(?<![a-z])(q?vel|velocity|speed|deltas?|twist|base_action|wheel|linear|angular|d[xyz])(?![a-z])"
)
_GRIPPERS = re.compile("grip|jaw|finger|claw")


def _floats(values: Iterable[float | None], unset: float) -> Actions:
    return np.array([unset if value is None else value for value in values], np.float32)


def _stops_at_zero(space: ActionSpace, names: list[str], lowest: Actions, highest: Actions) -> NDArray[np.bool_]:
    """Per column, whether it commands a motion, so that repeating it would keep the robot going."""
    is_led_by_velocities = space.mask("velocity").any() or not space.mask("position").any()
    stops = space.mask("velocity")
    for column, (joint, name) in enumerate(zip(space.joints, map(str.lower, names), strict=True)):
        if joint.kind == "position" or _GRIPPERS.search(name) or not lowest[column] <= 0 <= highest[column]:
            continue
        goes_both_ways = min(-lowest[column], highest[column]) > 2 * RANGE_MARGIN * (highest[column] - lowest[column])
        is_key = 0 in joint.levels and goes_both_ways
        is_gripper_by_index = column == len(names) - 1 >= 3
        is_stick = joint.kind == "plain" and goes_both_ways and is_led_by_velocities and not is_gripper_by_index
        stops[column] |= bool(_MOTIONS.search(name)) or (is_key and not is_gripper_by_index) or is_stick
    return stops


class Guards:
    def __init__(self, space: ActionSpace, spec: Spec) -> None:
        limits = spec["limits"]
        joints = space.joints
        self.space = space
        self.n_blended = limits["n_blended"]
        self.lowest = _floats(limits["lowest"], -np.inf)
        self.highest = _floats(limits["highest"], np.inf)
        self.usual_step = (1 + SPEED_MARGIN) * _floats((joint.largest_step for joint in joints), np.inf)
        self.largest_step = self.usual_step if limits["limits_speed"] else np.full_like(self.usual_step, np.inf)
        self.largest_lag = (1 + SPEED_MARGIN) * _floats((joint.largest_lag for joint in joints), np.inf)
        self.is_position = space.mask("position")
        self._stops_at_zero = _stops_at_zero(space, spec["output"]["names"], self.lowest, self.highest)
        motion = spec["demonstrated"] and spec["demonstrated"]["motion"]
        self._local_speed = LocalSpeed(motion) if motion and limits["limits_speed"] else None
        self._tapped = [action for action in limits["summed"] if joints[action].levels]
        self._fenced = [action for action, joint in enumerate(joints) if joint.poses and limits["limits_range"]]
        self._largest_pose = _IMPLAUSIBLE_FACTOR * np.abs([self.lowest, self.highest])[:, space.is_followed].max(
            initial=0
        )

    def at_rest(self, state: States, otherwise: Actions) -> Actions:
        """The action (B, A) whose positions hold a robot where `state` (B, S) has it."""
        pose = self.space.pose(state, otherwise)
        is_no_pose = self.space.is_followed & (np.abs(pose) > self._largest_pose)
        return np.where(is_no_pose, pose.clip(self.lowest, self.highest), pose)

    def holding(self, previous: Actions) -> Actions:
        """The action that stops a robot whose last one was `previous`."""
        return np.where(self._stops_at_zero, np.float32(0), previous)

    def towards(self, target: Actions, previous: Actions, n_steps: int) -> Actions:
        """The path (B, n_steps, A) from `previous` to `target`, at the speed limit."""
        reach = self.largest_step * np.arange(1, n_steps + 1, dtype=np.float32)[:, None]
        return np.asarray(previous[:, None] + (target - previous)[:, None].clip(-reach, reach))

    def blend(self, chunk: Actions, rest: Actions) -> Actions:
        """Blend smoothly from the `rest` (B, n, A) of the last chunk into `chunk` (B, C, A).

        The blend ends before the next chunk, so the robot switches routes and never follows the average of two.
        """
        steps = np.arange(min(self.n_blended, chunk.shape[1]))
        done = (steps + 1) / (len(steps) + 1)
        old_share = (1 - done**2 * (3 - 2 * done))[:, None] * self.is_position
        blended = self.space.short_way(chunk, rest[:, :1]).clip(self.lowest, self.highest)
        blended[:, steps] += old_share * (rest[:, np.minimum(steps, rest.shape[1] - 1)] - blended[:, steps])
        return blended

    def rounded(self, chunk: Actions) -> Actions:
        """`chunk` (B, C, A) within the allowed range, and with each key or switch at one of its levels."""
        return self.space.snapped(self._as_taps(chunk).clip(self.lowest, self.highest))

    def slowed(self, chunk: Actions, previous: Actions, tasks: NDArray[np.int64]) -> Actions:
        """`chunk` within the speed limit, from `previous` (B, A). A robot outside the range enters it at that speed."""
        slowed = chunk.copy()
        for action in slowed.swapaxes(0, 1):
            wanted = self.space.short_way(action, previous)
            if self._local_speed:
                wanted = self._local_speed.limited(wanted, previous, tasks)
            previous = action[:] = wanted.clip(previous - self.largest_step, previous + self.largest_step)
        return slowed

    def fenced(self, chunk: Actions, state: States) -> Actions:
        """`chunk` without the velocities that would leave the demonstrated poses."""
        fenced = chunk.copy()
        readings = self.space.readings(state)
        for column in self._fenced:
            self._fence(fenced[..., column], readings[:, column], column)
        return fenced

    def _as_taps(self, chunk: Actions) -> Actions:
        """A key is down or up, so a slow move must become a few taps. Rounding each step alone would give none."""
        if not self._tapped:
            return chunk
        chunk, remainder = chunk.copy(), np.zeros_like(chunk[:, 0])
        for action in chunk.swapaxes(0, 1):
            remainder += action
            action[:, self._tapped] = self.space.snapped(remainder)[:, self._tapped]
            remainder -= action
        return chunk

    def _fence(self, velocities: Actions, reading: States, column: int) -> None:
        """Zero, in place, each velocity (B, C) that would move its joint out of the demonstrated range."""
        joint = self.space.joints[column]
        low, high = joint.poses + RANGE_MARGIN * np.ptp(joint.poses) * np.array([-1, 1])
        lowest = np.where(reading < low, reading, low - joint.overrun)
        highest = np.where(reading > high, reading, high + joint.overrun)
        for velocity in velocities.T:
            reached = reading + joint.gain * velocity
            is_out = (reached < lowest) | (reached > highest)
            velocity[is_out] = 0
            reading = np.where(is_out, reading, reached)
