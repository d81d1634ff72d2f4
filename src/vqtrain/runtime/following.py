"""Compares a robot's pose with its targets. All values are in the `ActionSpace`'s encoding."""

import numpy as np
from numpy.typing import NDArray

from .guards import Actions, Guards, States
from .spec import Spec

# A joint still counts as following its target if it exceeds its demonstrated lag by this many of its largest steps.
_SLACK_STEPS = 2
# In control steps: a robot may begin to move this much later than the demonstrations suggest.
_EXTRA_DELAY = 2
# As a share of the largest step: how precisely a reading locates the robot along its targets.
_PRECISION = 0.25


class Follower:
    def __init__(self, spec: Spec, guards: Guards) -> None:
        self.guards = guards
        self.space = guards.space
        self.slack = guards.largest_lag + _SLACK_STEPS * guards.usual_step
        self._gains = np.array([joint.gain for joint in self.space.joints], np.float32) * self.space.is_followed
        self._starts = np.array(spec["demonstrated"]["starts"] if spec["demonstrated"] else [], np.float32)

    def pose(self, state: States, near: Actions) -> Actions:
        """The action (B, A) that holds the robot at `state`. Columns without a state reading are taken from `near`."""
        return self.space.short_way(self.space.pose(state, near), near)

    def strays(self, state: States, before: States, targets: Actions) -> NDArray[np.bool_]:
        """Per robot and joint, whether it is far from where it was `before` and from all its `targets` (B, n, A)."""
        poses = np.concatenate([self.pose(before, targets[:, 0])[:, None], targets], axis=1)
        return self._is_outside(self.pose(state, targets[:, 0]), poses.min(axis=1), poses.max(axis=1))

    def is_at_a_start(self, state: States, near: Actions) -> NDArray[np.bool_]:
        if not self._starts.size:
            return np.zeros(len(state), bool)
        ends = np.sort([self.pose(np.tile(end, (len(state), 1)), near) for end in self._starts], axis=0)
        return np.asarray(~self._is_outside(self.pose(state, near), *ends).any(axis=1))

    def _is_outside(self, pose: Actions, low: Actions, high: Actions) -> NDArray[np.bool_]:
        return np.asarray(np.abs(pose - pose.clip(low, high)) > self.slack)

    def count_executed(self, state: States, before: States, sent: Actions, offered: Actions, assumed: int) -> int:
        """How many of the `offered` actions (B, n, A) the robot has executed: `assumed`, or the nearest that fits.

        The robot was at `before` with the target `sent`. Its pose must lie between a target and a lagging robot's pose.
        """
        targets = np.concatenate([sent[:, None], offered], axis=1)
        lagging = [self.pose(before, sent)] * (1 + _EXTRA_DELAY)
        for target in offered.swapaxes(0, 1):
            lagging.append(lagging[-1] + self._gains * (target - lagging[-1]))
        behind = np.stack(lagging[: targets.shape[1]], axis=1)
        pose = self.pose(state, sent)[:, None]
        gaps = np.abs(pose - pose.clip(np.minimum(behind, targets), np.maximum(behind, targets)))
        misses = (gaps / self.guards.usual_step)[..., self.space.is_followed].max(axis=(0, 2), initial=0)
        fitting = np.flatnonzero(misses <= misses.min() + _PRECISION)
        return int(fitting[np.abs(fitting - assumed).argmin()])
