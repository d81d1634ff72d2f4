"""Turning a signal into a request to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType


class StopRequest:
    """`number` is that of the first signal received, or 0."""

    def __init__(self) -> None:
        self.number = 0
        self._was_interrupted = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._was_interrupted:
                os._exit(128 + number)
            self._was_interrupted = True
            # Not print, which is not re-entrant.
            with contextlib.suppress(OSError):
                os.write(2, b"\nSaving, then stopping. A second Ctrl-C exits at once.\n")
        self.number = self.number or number

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        names = ["SIGTERM", "SIGINT", "SIGUSR1"] if threading.current_thread() is threading.main_thread() else []
        numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
