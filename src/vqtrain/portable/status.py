"""Whether a policy has finished or is lost, from what its network says of each observation that it plans from."""

from dataclasses import dataclass

# Progress beyond this is the end, in an episode that has been seen well before it.
_FINISHED, _UNDER_WAY = 0.92, 0.8
# Strangeness is 1 a little beyond the held-out demonstrations' highest. A finish must look more familiar than that.
_FAMILIAR = 0.9
# So much progress ends a stall, which may last this many times as long as any demonstrated one.
PROGRESS_STEP, _PATIENCE = 0.1, 3


@dataclass(frozen=True)
class Status:
    """All None for a policy that has not learned a status."""

    progress: float | None = None  # from 0 to 1
    is_finished: bool | None = None
    is_lost: bool | None = None
    reason: str | None = None  # why it is lost


class StatusTracker:
    """One robot's episode."""

    def __init__(self, longest_stall: float | None, fps: float) -> None:
        self.longest_stall, self.fps = longest_stall, fps
        self.status = Status() if longest_stall is None else Status(0.0, False, False, "")
        self._lowest, self._mark, self._marked_at = 1.0, -1.0, 0
        self._strangeness = 0.0

    def update(self, tick: int, progress: float, strangeness: float, fault: str) -> None:
        """`fault` is what is wrong with a camera, if anything."""
        if self.longest_stall is None:
            return
        self._lowest = min(self._lowest, progress)
        self._strangeness = ((self._strangeness or min(strangeness, 1)) + strangeness) / 2  # One look may mislead.
        if progress > self._mark + PROGRESS_STEP:
            self._mark, self._marked_at = progress, tick
        is_at_end = (
            progress > _FINISHED
            and self._lowest < _UNDER_WAY
            and max(strangeness, self._strangeness) < _FAMILIAR
            and not fault
        )
        if self.status.is_finished or is_at_end:
            self.status = Status(1.0, True, False, "")
            return
        reason = fault
        if not fault and self._strangeness > 1:
            reason = "What it sees is unlike anything in the demonstrations."
        elif not fault and tick - self._marked_at > _PATIENCE * self.longest_stall:
            reason = f"It has made no progress for {(tick - self._marked_at) / self.fps:.1f} s."
        self.status = Status(progress, False, bool(reason), reason)
