"""What stands between a predicted chunk and the motors. All of it is in the `ActionSpace`'s encoding."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from .action_space import ActionSpace
from .spec import Limits

Actions = NDArray[np.float32]
States = NDArray[np.float32]

# Actions and poses may pass the demonstrated range by this share of it, and speeds the demonstrated one by this.
RANGE_MARGIN, SPEED_MARGIN = 0.05, 0.25
# A reading this many times as large as any demonstrated target is a glitch or in other units, and no pose.
_UNBELIEVABLE = 4


def _floats(values: Iterable[float | None], unset: float) -> Actions:
    return np.array([unset if value is None else value for value in values], np.float32)


class Guards:
    def __init__(self, space: ActionSpace, limits: Limits) -> None:
        self.space, self.n_blended, joints = space, limits["n_blended"], space.joints
        self.lowest, self.highest = _floats(limits["lowest"], -np.inf), _floats(limits["highest"], np.inf)
        self.usual_step = (1 + SPEED_MARGIN) * _floats((joint.largest_step for joint in joints), np.inf)
        self.largest_step = self.usual_step if limits["limits_speed"] else np.full_like(self.usual_step, np.inf)
        self.largest_lag = (1 + SPEED_MARGIN) * _floats((joint.largest_lag for joint in joints), np.inf)
        self.is_position, self.is_velocity = space.mask("position"), space.mask("velocity")
        self._tapped = [action for action in limits["summed"] if joints[action].levels]
        self._fenced = [action for action, joint in enumerate(joints) if joint.poses and limits["limits_range"]]
        self._largest_pose = _UNBELIEVABLE * np.abs([self.lowest, self.highest])[:, space.is_followed].max(initial=0)

    def at_rest(self, state: States, otherwise: Actions) -> Actions:
        """The action (B, A) whose positions hold a robot where `state` (B, S) has it."""
        pose = self.space.pose(state, otherwise)
        is_no_pose = self.space.is_followed & (np.abs(pose) > self._largest_pose)
        return np.where(is_no_pose, pose.clip(self.lowest, self.highest), pose)

    def holding(self, previous: Actions) -> Actions:
        """The action that stops a robot whose last one was `previous`."""
        return np.where(self.is_velocity, np.float32(0), previous)

    def blend(self, chunk: Actions, rest: Actions) -> Actions:
        """Glide from the `rest` (B, n, A) of the last chunk into `chunk` (B, C, A).

        The glide is over before the next chunk, so the robot changes route and never keeps to one in between.
        """
        steps = np.arange(min(self.n_blended, chunk.shape[1]))
        done = (steps + 1) / (len(steps) + 1)
        old_share = (1 - done**2 * (3 - 2 * done))[:, None] * self.is_position
        blended = self.space.short_way(chunk, rest[:, :1]).clip(self.lowest, self.highest)
        blended[:, steps] += old_share * (rest[:, np.minimum(steps, rest.shape[1] - 1)] - blended[:, steps])
        return blended

    def limit(self, chunk: Actions, previous: Actions, state: States) -> Actions:
        """`chunk` (B, C, A) within the range, and no faster than allowed from `previous` (B, A) on.

        A robot that starts outside the range is brought into it at that speed.
        """
        limited = self.space.snapped(self._as_taps(chunk).clip(self.lowest, self.highest))
        for action in limited.swapaxes(0, 1):
            wanted = self.space.short_way(action, previous)
            previous = action[:] = wanted.clip(previous - self.largest_step, previous + self.largest_step)
        readings = self.space.readings(state)
        for column in self._fenced:
            self._fence(limited[..., column], readings[:, column], column)
        return limited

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
        """Stop, in place, each velocity (B, C) that would carry its joint out of the demonstrated poses."""
        joint = self.space.joints[column]
        low, high = joint.poses + RANGE_MARGIN * np.ptp(joint.poses) * np.array([-1, 1])
        lowest = np.where(reading < low, reading, low - joint.overrun)
        highest = np.where(reading > high, reading, high + joint.overrun)
        for velocity in velocities.T:
            reached = reading + joint.gain * velocity
            is_out = (reached < lowest) | (reached > highest)
            velocity[is_out], reading = 0, np.where(is_out, reading, reached)
