"""Fills the queue of LeRobot's real-time chunking, so that the robot gets each guarded action at the right time.

While its queue is short, LeRobot asks again at once. It drops from each answer the steps that it has executed since.
"""

import math
import time

import numpy as np
import torch
from torch import Tensor

from vqtrain.control.policy import Policy

_LEROBOTS_FPS = 30


class RealTimeQueue:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.fps = policy.fps or _LEROBOTS_FPS
        self.size = policy.spec["output"]["shape"][0]
        self.reset()

    def reset(self) -> None:
        self._chunk = torch.zeros(0, len(self.policy.action_names))
        self._asked_at = time.perf_counter()
        self._most_steps = 1  # the most control steps that a prediction has taken, not counting the first

    def refill(self, batch: dict[str, Tensor], left_over: Tensor | None) -> Tensor:
        """The queue's next content (1, size, A). `left_over` is the start of what it still holds."""
        began = time.perf_counter()
        n_sent = self._count_sent(left_over)
        is_running = bool(len(self._chunk))
        if (n_early := min(self.policy.spec["n_action_steps"], len(self._chunk) // 2) - n_sent) > 0:
            time.sleep(n_early / self.fps)
            return self._from(n_sent, self.size)[None]
        self._chunk = self.policy.predict_action_chunk(batch, n_executed=n_sent, n_committed=self._most_steps)[0]
        if is_running:
            self._most_steps = max(self._most_steps, math.ceil((time.perf_counter() - began) * self.fps))
        self._asked_at = began if is_running else time.perf_counter()
        return self._from(0, self.size)[None]

    def _from(self, start: int, count: int) -> Tensor:
        """Past the chunk's end, the robot holds still."""
        holding = self.policy._runner.guards.holding(self._chunk[-1].numpy(force=True))
        rest = torch.from_numpy(holding).to(self._chunk.device).expand(start + count, -1)
        return torch.cat([self._chunk, rest])[start : start + count]

    def _count_sent(self, left_over: Tensor | None) -> int:
        """The index of `left_over` in the chunk. Among equal actions, the elapsed time decides."""
        if left_over is None or not len(self._chunk):
            return len(self._chunk)
        indices = np.arange(len(self._chunk))
        is_match = [torch.equal(self._chunk[index], left_over[0].to(self._chunk.device)) for index in indices]
        due = (time.perf_counter() - self._asked_at) * self.fps
        return int(min(indices[is_match], key=lambda index: abs(index - due), default=len(self._chunk)))
