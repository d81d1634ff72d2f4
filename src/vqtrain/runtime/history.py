"""One robot's earlier states, for the policy's memory."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

State = NDArray[np.float32]


class History:
    """Keeps one state for each plan, because a server's client sends no more. Time is in control steps."""

    def __init__(self, n_steps: int, stride: int) -> None:
        self._ages = stride * np.arange(n_steps)[::-1]
        self._span = n_steps * stride
        self._seen: deque[tuple[int, State]] = deque()

    def clear(self) -> None:
        self._seen.clear()

    def add(self, state: State, n_passed: int) -> None:
        """Add a state `n_passed` control steps after the last one. With 0, it replaces the last one."""
        now = self._seen[-1][0] + n_passed if self._seen else 0
        if self._seen and not n_passed:
            self._seen.pop()
        self._seen.append((now, state))
        while len(self._seen) > 1 and self._seen[1][0] <= now - self._span:
            self._seen.popleft()

    def states(self) -> State:
        """(H, S), evenly spaced and oldest first. The first state is repeated for earlier times."""
        times, states = map(np.array, zip(*self._seen, strict=True))
        indices = np.interp(times[-1] - self._ages, times, np.arange(len(times)))
        earlier = states[np.floor(indices).astype(int)]
        later = states[np.ceil(indices).astype(int)]
        return np.asarray(earlier + (indices % 1)[:, None] * (later - earlier), np.float32)
