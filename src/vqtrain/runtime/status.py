"""Whether a policy has finished or is lost, from what its network says of each observation that it plans from."""

import math
from dataclasses import dataclass

# Progress beyond NEAR_THE_END leads to a finish, in an episode that has been seen at less than _UNDER_WAY.
NEAR_THE_END = 0.92
_UNDER_WAY = 0.8
# Progress may be this much too high there. Beyond that, the end is hard to tell, as where people go on adjusting an
# object, and the robot gets this many times the excess as extra time.
_USUAL_END_ERROR = 0.04
_END_PATIENCE = 6
# The novelty score is 1 a little beyond the demonstrations' highest. A finish must look more familiar than that.
_FAMILIAR = 0.9
# The newest plan's weight in the running average of that score. A brief oddity, such as a fumbled grasp, is not lost.
_NOVELTY_WEIGHT = 0.25
# So much progress ends a stall, which may last this many times as long as any demonstrated one.
PROGRESS_STEP = 0.1
_PATIENCE = 3
# An episode that got past _BEGUN starts again once the scene has looked like a start for this long.
_AT_THE_START = 0.12
_BEGUN = 0.3
_RESTART_SECONDS = 0.5


@dataclass(frozen=True)
class Status:
    """All None for a policy that has not learned a status."""

    progress: float | None = None  # from 0 to 1
    is_finished: bool | None = None
    is_lost: bool | None = None
    reason: str | None = None  # why it is lost


class StatusTracker:
    """One robot's episode."""

    def __init__(self, longest_stall: float | None, fps: float, end_error: float = 0) -> None:
        self.longest_stall = longest_stall
        self.fps = fps
        self._extra_share = _END_PATIENCE * max(0, end_error - _USUAL_END_ERROR)
        self.restart()

    def restart(self) -> None:
        self.status = Status() if self.longest_stall is None else Status(0.0, False, False, "")
        self.was_lost = False
        self.is_new = True  # until the next update
        self._lowest = 1.0
        self._mark = -1.0
        self._marked_at = 0
        self._novelty = 0.0
        self._ends_at = math.inf
        self._at_start_since = math.inf

    def update(self, step: int, progress: float, novelty: float, fault: str = "", may_end: bool = True) -> None:
        """`fault` is what is wrong with a camera. Without `may_end`, the robot has something left to do."""
        if self.longest_stall is None:
            return
        if self._is_back_at_the_start(step, progress, is_familiar=novelty < 1 and not fault):
            self.restart()
            return
        self.is_new = False
        self._lowest = min(self._lowest, progress)
        self._novelty = (1 - _NOVELTY_WEIGHT) * (self._novelty or min(novelty, 1)) + _NOVELTY_WEIGHT * novelty
        if progress > self._mark + PROGRESS_STEP or fault:  # A robot that waits for its camera is not stalled.
            self._mark = self._mark if fault else progress
            self._marked_at = step
        # An end that came between two plans stands, even if the robot has since begun its task again.
        has_ended = step >= self._ends_at
        if not may_end:
            self._ends_at = math.inf
        elif max(novelty, self._novelty) < _FAMILIAR and not fault:
            self._expect_the_end(step, progress)
        if self.status.is_finished or ((has_ended or step >= self._ends_at) and not fault):
            self.status = Status(1.0, True, False, "")
            return
        reason = fault
        if not fault and self._novelty > 1:
            reason = "What the policy sees is unlike anything in the demonstrations."
        elif not fault and step - self._marked_at > _PATIENCE * self.longest_stall:
            reason = f"It has made no progress for {(step - self._marked_at) / self.fps:.1f} s."
        self.was_lost |= bool(reason)
        self.status = Status(progress, False, bool(reason), reason)

    def _expect_the_end(self, step: int, progress: float) -> None:
        """The robot stops at a finish, so it first gets the time that the slowest demonstration took from here."""
        assert self.longest_stall is not None
        if progress > NEAR_THE_END and self._lowest < _UNDER_WAY:
            longest_episode = self.longest_stall / (2 * PROGRESS_STEP)
            self._ends_at = min(self._ends_at, step + (1 - progress + self._extra_share) * longest_episode)
        elif progress < _UNDER_WAY:
            self._ends_at = math.inf

    def _is_back_at_the_start(self, step: int, progress: float, is_familiar: bool) -> bool:
        looks_like_a_start = is_familiar and progress < _AT_THE_START and self._mark > _BEGUN
        self._at_start_since = min(self._at_start_since, step) if looks_like_a_start else math.inf
        return step - self._at_start_since >= _RESTART_SECONDS * self.fps
