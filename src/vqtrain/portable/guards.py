"""What stands between a predicted chunk and the motors."""

import numpy as np
from numpy.typing import NDArray

from .inputs import Spec

Actions = NDArray[np.float32]

# A reading this many times as large as any demonstrated target is a glitch or in other units, and no pose.
_UNBELIEVABLE = 4


def _floats(values: list[float | None], unset: float) -> Actions:
    return np.array([unset if value is None else value for value in values], np.float32)


class Guards:
    def __init__(self, spec: Spec) -> None:
        limits = spec["limits"]
        self.lowest, self.highest = _floats(limits["lowest"], -np.inf), _floats(limits["highest"], np.inf)
        self.largest_step, self.largest_gap = (
            _floats(limits[name], np.inf) for name in ("largest_step", "largest_gap")
        )
        self.is_position = np.array([column is not None for column in limits["followed"]])
        self.followed = [column or 0 for column in limits["followed"]]
        self.n_blended = limits["n_blended"]
        self._largest_pose = _UNBELIEVABLE * np.abs([self.lowest, self.highest])[:, self.is_position].max(initial=0)

    def at_rest(self, state: NDArray[np.float32]) -> Actions:
        """The action (B, A) that holds a robot where `state` (B, S) has it. Only its position targets mean anything."""
        pose = self._pose(state)
        return np.where(np.abs(pose) > self._largest_pose, pose.clip(self.lowest, self.highest), pose)

    def _pose(self, state: NDArray[np.float32]) -> Actions:
        return state[:, self.followed] if state.size else np.zeros((len(state), len(self.followed)), np.float32)

    def was_moved(self, before: NDArray[np.float32], action: Actions, state: NDArray[np.float32]) -> bool:
        """Whether `state` is nowhere on the way from the state `before` to `action`. A blocked joint is on that way."""
        pose, ends = self._pose(state), np.sort([self.at_rest(before), action], axis=0)
        is_off = np.abs(pose - pose.clip(*ends)) > self.largest_gap
        return bool((is_off & (np.abs(pose) <= self._largest_pose)).any())

    def blend(self, chunk: Actions, rest: Actions) -> Actions:
        """Glide from the `rest` (B, n, A) of the plan so far into `chunk` (B, C, A).

        The glide is over before the next plan, so the robot changes route and never keeps to one in between.
        """
        steps = np.arange(min(self.n_blended, chunk.shape[1]))
        done = (steps + 1) / (len(steps) + 1)
        old_share = (1 - done**2 * (3 - 2 * done))[:, None] * self.is_position
        blended = chunk.clip(self.lowest, self.highest)
        blended[:, steps] += old_share * (rest[:, np.minimum(steps, rest.shape[1] - 1)] - blended[:, steps])
        return blended

    def limit(self, chunk: Actions, previous: Actions) -> Actions:
        """`chunk` (B, C, A) within the range, and no faster than allowed from `previous` (B, A) on.

        A robot that starts outside the range is brought into it at that speed.
        """
        limited = chunk.clip(self.lowest, self.highest)
        if np.isfinite(self.largest_step).any():
            for action in limited.swapaxes(0, 1):
                previous = action.clip(previous - self.largest_step, previous + self.largest_step, out=action)
        return limited
