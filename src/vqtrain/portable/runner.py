"""A policy at work: its history, the plan being executed, and the next one on its way."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .guards import Actions, Guards
from .inputs import BadInput, Spec, Tick
from .monitor import Monitor
from .sentences import TaskBook


class Network(Protocol):
    def encode(self, frames: list[NDArray[np.uint8]]) -> Any:
        """Whatever `predict` needs of one step's frames."""

    def predict(
        self, states: NDArray[np.float32], steps: list[Any], tasks: NDArray[np.int64], noise: NDArray[np.float32]
    ) -> Actions:
        """States (B, N, S), the encoded steps, tasks (B,) and noise (B, G, K), to a chunk's unskipped rest."""


class Runner:
    """With `background`, plans are made in a thread. `delay` stands in for that: each plan then takes so many ticks."""

    def __init__(
        self, spec: Spec, network: Network, warn: Callable[[str], None], background: bool = False, delay: int = 0
    ) -> None:
        self.spec, self.network, self.guards, self.monitor = spec, network, Guards(spec), Monitor(spec, warn)
        self.tasks = TaskBook(spec, warn)
        self._worker, self._delay = ThreadPoolExecutor(1) if background else None, delay
        # While a plan is made, the robot lives on the rest of the last one, so there must be a rest.
        most = max(1, spec["output"]["shape"][0] // 2) if background or delay else spec["n_action_steps"]
        self._interval: int = min(spec["n_action_steps"], most)
        self.n_waits = 0  # ticks, but for each episode's first, that had to wait for a plan
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        self._seed = seed
        self._generators: list[np.random.Generator] = []
        self._states: deque[NDArray[np.float32]] = deque(maxlen=self.spec["n_obs_steps"])
        self._frames: deque[Callable[[], Any]] = deque(maxlen=self.spec["n_frames"])
        self._sent: Actions | None = None  # the latest action
        self._plan: Actions = np.zeros((1, 0, 1), np.float32)  # those to come
        self._pending: Future[Actions] | None = None
        self._tick, self._planned_at = 0, -self._interval
        self.monitor.reset()

    @property
    def needs_frames(self) -> bool:
        """Whether a plan will see the frames of the coming tick."""
        return bool(min(self._planned_at + self._interval - self._tick, self._plan.shape[1]) < self.spec["n_frames"])

    def act(self, tick: Tick) -> Actions:
        """This tick's actions (B, A)."""
        self._check(tick)
        self._remember(tick, self.needs_frames)
        self._collect()
        if not self._pending and (self._tick >= self._planned_at + self._interval or not self._plan.size):
            self._pending, self._planned_at = self._begin_plan(tick), self._tick
            self._collect()
        self._advance(1)
        assert self._sent is not None
        return self._sent.copy()

    def chunk(self, ticks: Sequence[Tick], n_executed: int, n_committed: int = 0) -> Actions:
        """The plan (B, C, A) from the last of `ticks` on, for a caller that has sent `n_executed` of the last plan.

        Its first `n_committed` actions stay the last plan's: the caller will have sent those before it has this one.
        """
        newest, self._pending = ticks[-1], None
        for tick in ticks:
            self._check(tick._replace(sentences=newest.sentences))
        for tick in [*self._in_between(ticks[0], n_executed - len(ticks)), *ticks][-self.spec["n_obs_steps"] :]:
            self._remember(tick, with_frames=True)
        chunk = self._begin_plan(newest).result()
        # Only now, so that a caller who asks again after an error does not advance twice.
        self._advance(n_executed if self._plan.size else 0)
        committed, self._planned_at = self._plan[:, :n_committed], self._tick
        if n_committed := committed.shape[1]:
            sent = self._sent
            self._sent, self._plan = committed[:, -1], self._plan[:, n_committed:]
            self._join(chunk[:, n_committed:])
            self._sent, self._plan = sent, np.concatenate([committed, self._plan], axis=1)
        else:
            self._join(chunk)
        return self._plan.copy()

    def is_another_episode(self, tick: Tick, n_executed: int) -> bool:
        """Whether something else than `n_executed` actions of the plan has moved the robot."""
        if not self._plan.size or len(tick.state) != len(self._plan):
            return False
        return self.guards.was_moved(self._states[-1], self._plan[:, : max(1, n_executed)][:, -1], tick.state)

    def _in_between(self, later: Tick, n_unseen: int) -> list[Tick]:
        """Stand-ins for the ticks that nobody showed: states on the straight line, and the newer frames."""
        if not self._states:
            return []
        backs = range(min(n_unseen, self.spec["n_obs_steps"] - 1), 0, -1)
        step = (later.state - self._states[-1]) / max(1, n_unseen + 1)
        return [later._replace(state=later.state - back * step) for back in backs]

    def _check(self, tick: Tick) -> None:
        self.tasks.numbers(tick.sentences)
        if not self._generators:
            seeds = [None if self._seed is None else self._seed + index for index in range(len(tick.state))]
            self._generators = [np.random.default_rng(seed) for seed in seeds]
        if len(tick.state) != len(self._generators):
            raise BadInput(
                f"The batch went from {len(self._generators)} to {len(tick.state)}. Call reset() in between."
            )

    def _remember(self, tick: Tick, with_frames: bool) -> None:
        # An episode's first observation stands in for those before it.
        self._states.extend([tick.state] * (1 if self._states else self.spec["n_obs_steps"]))
        if with_frames:
            # A copy, since a camera reuses its buffer. Each frame is encoded once: as it arrives, or by the worker.
            encoded = functools.cache(functools.partial(self.network.encode, [stack.copy() for stack in tick.frames]))
            if not self._worker:
                encoded()
            self._frames.extend([encoded] * (1 if self._frames else self.spec["n_frames"]))

    def _begin_plan(self, tick: Tick) -> Future[Actions]:
        self.monitor.inspect(tick, self._tick)
        noise = np.stack([source.random(self.spec["noise"]["shape"], dtype=np.float32) for source in self._generators])
        states, frames, tasks = np.stack(self._states, axis=1), list(self._frames), self.tasks.numbers(tick.sentences)

        def plan() -> Actions:
            chunk = self.network.predict(states, [encoded() for encoded in frames], tasks, noise)
            if not np.isfinite(chunk).all():
                raise FloatingPointError(
                    "The policy computed a non-finite action. Its weights are damaged: use another checkpoint."
                )
            return chunk

        if self._worker:
            return self._worker.submit(plan)
        finished: Future[Actions] = Future()
        finished.set_result(plan())
        return finished

    def _collect(self) -> None:
        """Take up the pending plan if it is ready, or if there is nothing else to do."""
        age = self._tick - self._planned_at
        is_ready = self._pending and self._pending.done() and age >= self._delay
        if self._pending and (is_ready or not self._plan.size):
            self.n_waits += not is_ready and self._sent is not None
            pending, self._pending = self._pending, None
            self._join(pending.result()[:, age:])

    def _join(self, chunk: Actions) -> None:
        if self._sent is None:
            self._plan = self.guards.limit(chunk, self.guards.at_rest(self._states[-1]))
        else:
            rest = self._plan if self._plan.size else self._sent[:, None]
            self._plan = self.guards.limit(self.guards.blend(chunk, rest), self._sent)

    def _advance(self, n_ticks: int) -> None:
        if n_ticks:
            self._sent, self._plan = self._plan[:, :n_ticks][:, -1], self._plan[:, n_ticks:]
            self._tick += n_ticks
