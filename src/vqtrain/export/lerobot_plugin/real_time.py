"""Feeding the queue of LeRobot's real-time chunking, so that the robot gets each guarded action in its turn.

LeRobot asks again at once while its queue is short. From each answer it drops the ticks that the answer took, rounded
up, whether or not the robot used them. With plans of a few milliseconds, that alone would race through every chunk.
"""

import math
import threading
import time

import torch
from torch import Tensor

from vqtrain.control.policy import Policy

_LEROBOTS_FPS = 30
# LeRobot keeps the last episode's observation until its loop runs again.
_TICKS_AFTER_RESET = 3


class RealTimeQueue:
    def __init__(self, policy: Policy, n_action_steps: int) -> None:
        self.policy, self.n_action_steps, self.fps = policy, n_action_steps, policy.fps or _LEROBOTS_FPS
        self._is_reset = threading.Event()
        self._begin()

    def reset(self) -> None:
        """From the loop's thread. An answer that is being made is void."""
        self._is_reset.set()

    def _begin(self) -> None:
        self._plan = self._answer = torch.zeros(0, len(self.policy.action_names))
        self._most_ticks = 1  # that a plan has taken, but for the first

    def refill(self, batch: dict[str, Tensor], left_over: Tensor | None) -> Tensor:
        """The queue's next content (1, steps, A). `left_over` is the start of what it still holds, then zeros."""
        if not self._is_reset.is_set():
            self._prepare(batch, left_over)
        if self._is_reset.is_set():
            self._is_reset.clear()
            self._begin()
            self.policy.reset(seed=int(torch.randint(2**31, ())))
            time.sleep(_TICKS_AFTER_RESET / self.fps)
        return self._answer[None]

    def _prepare(self, batch: dict[str, Tensor], left_over: Tensor | None) -> None:
        began, n_left = time.monotonic(), min(self._count(left_over), len(self._plan))
        n_sent, is_running = len(self._plan) - n_left, bool(len(self._plan))
        if (n_early := min(self.n_action_steps, len(self._plan) // 2) - n_sent) > 0:
            time.sleep(n_early / self.fps)
        else:
            self._plan = self.policy.predict_action_chunk(batch, n_executed=n_sent, n_committed=self._most_ticks)[0]
            n_sent = 0
        n_ticks = math.ceil((time.monotonic() - began) * self.fps)
        if is_running and n_early <= 0:
            self._most_ticks = max(self._most_ticks, n_ticks)
        # Something for LeRobot to drop: its rounding, and the ticks for which the queue had nothing.
        spare = self._plan[n_sent].expand(1 + max(0, n_ticks - n_left), -1)
        self._answer = torch.cat([spare, self._plan[n_sent:]])

    def _count(self, left_over: Tensor | None) -> int:
        """How many actions of the last answer are still to be sent."""
        if left_over is None or not len(self._answer):
            return 0
        padded = torch.cat([self._answer, torch.zeros_like(left_over)])
        matches = (padded.unfold(0, len(left_over), 1) == left_over.T).flatten(1).all(dim=1)
        return int(matches.flip(0).int().argmax())
