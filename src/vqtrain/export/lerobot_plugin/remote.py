"""Answering LeRobot's policy server, whose client does not say how many actions it has executed.

The client asks at any time, goes on with the last reply while it waits, and then joins the new one at the action that
is due. So a reply must be safe to join anywhere, also if our count is off by one. Half the speed limit ensures that.
"""

import time

import numpy as np
import torch
from torch import Tensor

from vqtrain.control.policy import Policy, our_errors
from vqtrain.runtime.guards import Actions, States


class RemoteQueue:
    def __init__(self, policy: Policy, fps: float) -> None:
        self.policy = policy
        self.fps = fps
        self.runner = policy._runner
        self.reset()

    def reset(self) -> None:
        self._plan: Actions | None = None  # (1, n, A); this and the values below are encoded
        self._n_done = 0  # executed actions of the plan
        self._task: object = None
        # Of the last request: when its reply began, the robot's state and target, and the part that a client keeps.
        self._last: tuple[float, States, Actions, Actions] | None = None

    def refill(self, batch: dict[str, Tensor]) -> Tensor:
        """The chunk (1, size, A) from this observation on."""
        space = self.runner.space
        follower = self.runner.follower
        spec = self.policy.spec
        with our_errors():
            now = time.perf_counter()
            state = space.encode_state(self.policy._read(batch).state)
        offered: Actions | None = None
        if self._last:
            began_at, before, sent, reply = self._last
            n_executed = follower.count_executed(state, before, sent, reply, round((now - began_at) * self.fps))
            self._n_done += n_executed
            if not follower.strays(state, before, reply).any():
                offered = np.concatenate([sent[:, None], reply], axis=1)[:, n_executed:]
        # An early request gets the rest of the plan: a policy that plans at every control step makes little progress.
        is_due = self._n_done >= min(spec["n_action_steps"], spec["output"]["shape"][0] // 2)
        is_late = self._last and now - self._last[0] > spec["n_action_steps"] / self.fps
        if self._plan is None or offered is None or is_due or is_late or batch.get("task") != self._task:
            plan = self.policy.predict_action_chunk(batch, n_executed=self._n_done)
            self._plan = space.encode(plan.numpy(force=True))
            self._n_done = 0
            self._task = batch.get("task")
        if offered is None:
            offered = follower.pose(state, self._plan[:, 0])[:, None]
        chunk = self._joinable(self._plan, offered)
        # A client with nothing left to execute waits for the reply, however long planning takes.
        begins_at = now if offered.shape[1] > 1 else time.perf_counter()
        self._last = begins_at, state, offered[:, 0], chunk[:, : spec["n_action_steps"]]
        return torch.from_numpy(space.decode(chunk))

    def _joinable(self, plan: Actions, offered: Actions) -> Actions:
        """`offered` (1, n, A) is the robot's target now, and then what it will execute until this reply arrives."""
        guards = self.runner.guards
        reach = guards.largest_step / 2
        rest = guards.holding(plan[:, -1:]).repeat(self._n_done, axis=1)
        chunk = np.concatenate([plan, rest], axis=1)[:, self._n_done :]
        previous = offered[:, 0]
        for index, action in enumerate(chunk.swapaxes(0, 1)):
            wanted = self.runner.space.short_way(action, previous)
            if index < offered.shape[1]:
                wanted = wanted.clip(offered[:, index] - reach, offered[:, index] + reach)
            previous = action[:] = wanted.clip(previous - reach, previous + reach)
        return chunk
