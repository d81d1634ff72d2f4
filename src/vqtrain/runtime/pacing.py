"""Keeping a control loop at the rate of the recordings. A faster loop would move the robot faster."""

import statistics
from collections import deque
from collections.abc import Callable
from time import perf_counter, sleep, thread_time

_STEPS_TIMED = 30
# A loop may run this much faster, and after a late step it may catch up by this many steps.
_TOLERANCE = 1.03
_BURST = 2
_NOTABLE_FACTOR = 1.5


class Pacer:
    """Does not slow down a simulator: a loop that gave a seed, and that computes between steps instead of waiting."""

    def __init__(self, fps: float, warn: Callable[[str], None]) -> None:
        self.fps = fps
        self.warn = warn
        self._has_warned = False
        self._waited: deque[bool] = deque(maxlen=_STEPS_TIMED)
        self.reset(may_be_simulated=False)

    def reset(self, may_be_simulated: bool) -> None:
        self._may_be_simulated = may_be_simulated
        self._due = 0.0
        self._began: float | None = None
        self._returned: tuple[float, float] | None = None  # wall-clock time, and this thread's CPU time
        self._periods: list[float] = []  # of the loop, without the time that it slept here

    def before_step(self) -> None:
        now = perf_counter()
        if self._returned:
            self._waited.append(thread_time() - self._returned[1] < (now - self._returned[0]) / 2)
        if self._may_be_simulated and 2 * sum(self._waited) <= len(self._waited):
            self._began = None
            return
        if self._began is not None:
            self._note(now - self._began)
        period = 1 / (_TOLERANCE * self.fps)
        if (early := self._due - _BURST * period - now) > 0:
            sleep(early)
        self._due = max(self._due, now) + period
        self._began = perf_counter()

    def after_step(self) -> None:
        self._returned = perf_counter(), thread_time()

    def _note(self, period: float) -> None:
        if self._has_warned or len(self._periods) == _STEPS_TIMED:
            return
        self._periods.append(period)
        rate = 1 / max(statistics.median(self._periods), 1e-9)
        if len(self._periods) < _STEPS_TIMED or 1 / _NOTABLE_FACTOR < rate / self.fps < _NOTABLE_FACTOR:
            return
        self._has_warned = True
        effect = "select_action waits to match that rate" if rate > self.fps else "the robot moves more slowly"
        self.warn(
            f"The loop runs at {rate:.0f} control steps per second, but the policy was trained at {self.fps:g} fps, so "
            f"{effect}. Run the loop at policy.fps."
        )
