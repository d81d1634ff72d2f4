"""A policy at work: its history, the chunk being executed, and the next one on its way."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .action_space import ActionSpace
from .guards import Actions, Guards, States
from .inputs import BadInput, Tick
from .monitor import Monitor
from .sentences import TaskBook
from .spec import Spec
from .status import Status, StatusTracker


class Prediction(NamedTuple):
    chunk: Actions  # (B, C, A), without the skipped actions
    progress: NDArray[np.float32]  # (B,), from 0 to 1
    strangeness: NDArray[np.float32]  # (B,); over 1, the observation is unlike the demonstrations


class Network(Protocol):
    def encode(self, frames: list[NDArray[np.uint8]]) -> Any:
        """Whatever `predict` needs of one step's frames."""

    def predict(
        self, states: States, steps: list[Any], tasks: NDArray[np.int64], noise: NDArray[np.float32]
    ) -> Prediction:
        """From states (B, N, S), the encoded steps, tasks (B,) and noise (B, G, K)."""


@dataclass(frozen=True)
class Options:
    background: bool = False  # predict in a thread
    delay: int = 0  # stands in for that: each prediction takes so many ticks
    force: bool = False  # act on input that would be refused
    hold_still: bool = False  # once finished or lost


class Runner:
    """Takes and gives the dataset's numbers, and works in the `ActionSpace`'s encoding in between."""

    def __init__(
        self, spec: Spec, network: Network, warn: Callable[[str], None], options: Options | None = None
    ) -> None:
        self.spec, self.network, self.options = spec, network, (options := options or Options())
        self.space = ActionSpace.from_json(spec["space"])
        self.guards, self.monitor = Guards(self.space, spec["limits"]), Monitor(spec, self.space, warn, options.force)
        self.tasks = TaskBook(spec, warn, options.force)
        self._worker = ThreadPoolExecutor(1) if options.background else None
        if options.hold_still and spec["longest_stall"] is None:
            raise BadInput("This policy has no status, so it cannot hold still. Fine-tune it, or drop hold_still.")
        # While a chunk is predicted, the robot lives on the rest of the last one, so there must be a rest.
        most = (
            max(1, spec["output"]["shape"][0] // 2) if options.background or options.delay else spec["n_action_steps"]
        )
        self._interval: int = min(spec["n_action_steps"], most)
        self.n_waits = 0  # ticks, but for each episode's first, that had to wait for a chunk
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        self._seed = seed
        self._generators: list[np.random.Generator] = []
        self._states: deque[NDArray[np.float32]] = deque(maxlen=self.spec["n_obs_steps"])
        self._frames: deque[Callable[[], Any]] = deque(maxlen=self.spec["n_frames"])
        self._sent: Actions | None = None  # the latest action
        self._queue: Actions = np.zeros((1, 0, 1), np.float32)  # those to come
        self._pending: Future[Prediction] | None = None
        self._tick, self._asked_at = 0, -self._interval
        self._trackers = [StatusTracker(self.spec["longest_stall"], self.spec["fps"] or 30)]
        self._faults = [""]  # of each robot's cameras, at the last prediction
        self._is_held = np.zeros(1, bool)
        self.monitor.reset()

    @property
    def statuses(self) -> list[Status]:
        return [tracker.status for tracker in self._trackers]

    @property
    def needs_frames(self) -> bool:
        """Whether a prediction will see the frames of the coming tick."""
        return bool(min(self._asked_at + self._interval - self._tick, self._queue.shape[1]) < self.spec["n_frames"])

    def act(self, tick: Tick) -> Actions:
        """This tick's actions (B, A)."""
        [tick] = self._admitted([tick])
        self._remember(tick, self.needs_frames)
        self._collect()
        if not self._pending and (self._tick >= self._asked_at + self._interval or not self._queue.size):
            self._pending, self._asked_at = self._ask(tick), self._tick
            self._collect()
        self._advance(1)
        assert self._sent is not None
        return self.space.decode(self._sent)

    def chunk(self, ticks: Sequence[Tick], n_executed: int, n_committed: int = 0, from_pose: bool = False) -> Actions:
        """The chunk (B, C, A) from the last of `ticks` on, for a caller that has sent `n_executed` of the last one.

        Its first `n_committed` actions stay the last chunk's: the caller will have sent those before it has this one.
        With `from_pose`, it starts within the demonstrated lag of the robot, whatever the caller says that it sent.
        """
        ticks, self._pending = self._admitted(ticks), None
        for tick in [*self._in_between(ticks[0], n_executed - len(ticks)), *ticks][-self.spec["n_obs_steps"] :]:
            self._remember(tick, with_frames=True)
        prediction = self._ask(ticks[-1]).result()
        # Only now, so that a caller who asks again after an error does not advance twice.
        self._advance(n_executed if self._queue.size else 0)
        if from_pose and self._sent is not None:
            pose, lag = (
                self.space.short_way(self.guards.at_rest(ticks[-1].state, self._sent), self._sent),
                self.guards.largest_lag,
            )
            shift = self._sent.clip(pose - lag, pose + lag) - self._sent
            self._sent, self._queue = self._sent + shift, self._queue + shift[:, None]
        committed, self._asked_at = self._queue[:, :n_committed], self._tick
        if n_committed := committed.shape[1]:
            sent = self._sent
            self._sent, self._queue = committed[:, -1], self._queue[:, n_committed:]
            self._join(prediction, n_committed)
            self._sent, self._queue = sent, np.concatenate([committed, self._queue], axis=1)
        else:
            self._join(prediction, 0)
        return self.space.decode(self._queue)

    def expectation(self, n_actions: int) -> tuple[States, Actions] | None:
        """The last state that was seen, and the targets (B, n, A) that the robot may have been sent since."""
        return (self._states[-1], self._queue[:, : max(1, n_actions)]) if self._queue.size else None

    def drop_queue(self) -> None:
        """Predict afresh at the next tick, as after a change of task."""
        self._queue, self._pending = self._queue[:, :0], None
        self._trackers = [StatusTracker(own.longest_stall, own.fps) for own in self._trackers]
        self._is_held[:] = False

    def _in_between(self, later: Tick, n_unseen: int) -> list[Tick]:
        """Stand-ins for the ticks that nobody showed: states on the straight line, and the newer frames."""
        if not self._states:
            return []
        backs = range(min(n_unseen, self.spec["n_obs_steps"] - 1), 0, -1)
        step = (later.state - self._states[-1]) / max(1, n_unseen + 1)
        return [later._replace(state=later.state - back * step) for back in backs]

    def _admitted(self, ticks: Sequence[Tick]) -> list[Tick]:
        """Checked, with their states encoded."""
        ticks = [tick._replace(state=self.space.encode_state(tick.state)) for tick in ticks]
        size = len(ticks[-1].state)
        self.tasks.numbers(ticks[-1].sentences)
        if not self._generators:
            self.monitor.admit(ticks[-1])
            self._generators = [
                np.random.default_rng(None if self._seed is None else self._seed + n) for n in range(size)
            ]
            self._trackers = [StatusTracker(self.spec["longest_stall"], self.spec["fps"] or 30) for _ in range(size)]
            self._is_held = np.zeros(size, bool)
        if any(len(tick.state) != len(self._generators) for tick in ticks):
            raise BadInput(f"The batch went from {len(self._generators)} to {size}. Call reset() in between.")
        return ticks

    def _remember(self, tick: Tick, with_frames: bool) -> None:
        # An episode's first observation stands in for those before it.
        self._states.extend([tick.state] * (1 if self._states else self.spec["n_obs_steps"]))
        if with_frames:
            # A copy, since a camera reuses its buffer. Each frame is encoded once: as it arrives, or by the worker.
            encoded = functools.cache(functools.partial(self.network.encode, [stack.copy() for stack in tick.frames]))
            if not self._worker:
                encoded()
            self._frames.extend([encoded] * (1 if self._frames else self.spec["n_frames"]))

    def _ask(self, tick: Tick) -> Future[Prediction]:
        self._faults = self.monitor.dead_cameras(tick, self._tick)
        noise = np.stack([source.random(self.spec["noise"]["shape"], dtype=np.float32) for source in self._generators])
        states, frames, tasks = np.stack(self._states, axis=1), list(self._frames), self.tasks.numbers(tick.sentences)

        def predict() -> Prediction:
            prediction = self.network.predict(states, [encoded() for encoded in frames], tasks, noise)
            if not np.isfinite(prediction.chunk).all():
                raise FloatingPointError(
                    "The policy computed a non-finite action. Its weights are damaged: use another checkpoint."
                )
            return prediction

        if self._worker:
            return self._worker.submit(predict)
        finished: Future[Prediction] = Future()
        finished.set_result(predict())
        return finished

    def _collect(self) -> None:
        """Take up the pending chunk if it is ready, or if there is nothing else to do."""
        age = self._tick - self._asked_at
        is_ready = self._pending and self._pending.done() and age >= self.options.delay
        if self._pending and (is_ready or not self._queue.size):
            self.n_waits += not is_ready and self._sent is not None
            pending, self._pending = self._pending, None
            self._join(pending.result(), age)

    def _join(self, prediction: Prediction, n_past: int) -> None:
        chunk, state = prediction.chunk[:, n_past:], self._states[-1]
        for tracker, progress, strangeness, fault in zip(
            self._trackers, prediction.progress.tolist(), prediction.strangeness.tolist(), self._faults, strict=True
        ):
            tracker.update(self._asked_at, progress, strangeness, fault)
        previous = (
            self.guards.at_rest(state, chunk[:, 0].clip(self.guards.lowest, self.guards.highest))
            if self._sent is None
            else self._sent
        )
        if self._sent is not None:
            chunk = self.guards.blend(chunk, self._queue if self._queue.size else self._sent[:, None])
        self._queue = self.guards.limit(chunk, previous, state)
        if self.options.hold_still:
            self._is_held |= [bool(status.is_finished or status.is_lost) for status in self.statuses]
            self._queue[self._is_held] = self.guards.holding(previous)[self._is_held, None]

    def _advance(self, n_ticks: int) -> None:
        if n_ticks:
            self._sent, self._queue = self._queue[:, :n_ticks][:, -1], self._queue[:, n_ticks:]
            self._tick += n_ticks
