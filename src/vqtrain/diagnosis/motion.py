"""Causes in the robot: a joint that does not follow its commands, and a control loop that is too slow."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Features
from vqtrain.data.dataset import Dataset
from vqtrain.diagnosis.attempt import Attempt, Cause
from vqtrain.runtime.column_stats import with_floor

_SLOWEST_SHARE = 0.8
# Longer gaps between two control steps are pauses, as when a person takes over.
_PAUSE_SECONDS = 2.0
# A joint's error is averaged over this time.
_WINDOW_SECONDS = 1.0
# It may be this many times the demonstrations' largest, plus this share of the joint's range: a policy is jerkier.
_MARGIN = 1.5
_FLOOR = 0.04


def slow_loop(attempt: Attempt, fps: float) -> Cause | None:
    periods = np.diff(attempt.times)
    periods = periods[periods < max(_PAUSE_SECONDS, 3 * np.median(periods))] if len(periods) else periods
    if not periods.any() or (rate := 1 / periods.mean()) > _SLOWEST_SHARE * fps:
        return None
    return Cause(
        "slow_loop",
        f"The control loop ran at {rate:.3g} steps per second, but the policy needs {fps:g}. Plan in the background, "
        "read smaller images, or use a faster computer.",
    )


class JointFollowing:
    """Compares each joint with how it followed its commands in the demonstrations."""

    def __init__(self, dataset: Dataset, features: Features) -> None:
        self._features = features
        self._window = max(1, round(_WINDOW_SECONDS * dataset.fps))
        spans = [span for episode in dataset.episodes for span in dataset.stretches(episode)]
        self._bounds = {}
        drives = features.space.drives
        ranges = with_floor(np.ptp(dataset.state[:, list(drives.values())], axis=0)) if drives else np.zeros(0)
        for action, floor in zip(drives, _FLOOR * ranges, strict=True):
            errors = np.concatenate(
                [self._errors(action, dataset.actions[span], dataset.state[span]) for span in spans]
            )
            # The two sides differ: an object keeps a gripper from closing, but never from opening.
            self._bounds[action] = _MARGIN * errors.min(initial=0) - floor, _MARGIN * errors.max(initial=0) + floor

    def _errors(self, action: int, actions: NDArray[np.float32], state: NDArray[np.float32]) -> NDArray[np.float64]:
        """Over each window, how far the joint's moves fell short of those that its usual lag predicts."""
        space = self._features.space
        joint = space.joints[action]
        if len(state) <= self._window:
            return np.zeros(0)
        poses = space.short_way(space.pose(state, actions), actions)[:, action]
        readings = joint.target_readings(poses, state[:, space.drives[action]])
        errors = joint.tracking_errors(actions[:, action], readings).astype(np.float64)
        asked = errors + np.diff(readings)
        if joint.kind == "position":
            errors -= (1 / joint.gain - 1) * np.diff(readings)
        # A joint that gets further than expected, as in a slow loop, is following.
        errors = errors.clip(np.minimum(0, asked), np.maximum(0, asked))
        return np.convolve(errors, np.full(self._window, 1 / self._window), "valid")

    def first_fault(self, attempt: Attempt) -> Cause | None:
        found = []
        for action, (low, high) in self._bounds.items():
            errors = self._errors(action, attempt.actions, attempt.state)
            if len(steps := np.flatnonzero((errors < low) | (errors > high))):
                found.append((int(steps[0]) + self._window // 2, action))
        if not found:
            return None
        step, action = min(found)
        return Cause(
            "joint",
            f"{self._features.action_names[action]} did not follow its commands, from {attempt.times[step]:.1f} s on. "
            "Check its motor, its power and its calibration, and that nothing blocks it.",
            step,
        )
