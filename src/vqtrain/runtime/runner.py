"""A running policy: its history, the chunk that is being executed, and the prediction of the next one."""

import functools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .action_space import ActionSpace
from .following import Follower
from .guards import Actions, Guards, States
from .history import History
from .inputs import BadInput, Inputs, Refusal
from .listener import GuardedPlan, Listener
from .monitor import Monitor
from .next_attempt import SceneWatch
from .prediction import Prediction
from .sentences import TaskBook
from .spec import ASSUMED_FPS, Spec
from .status import Status, StatusTracker

# A caller that is this late after its actions ran out has paused, and the robot may have been moved meanwhile.
_PAUSE_SECONDS = 1.0
# A robot has moved once a joint has crossed this share of its range.
_LEAST_TRAVEL = 0.1


class Network(Protocol):
    def encode(self, images: list[NDArray[np.uint8]]) -> Any:
        """Whatever `predict` needs from the images of one control step."""

    def predict(
        self, states: States, steps: list[Any], tasks: NDArray[np.int64], history: States, noise: NDArray[np.float32]
    ) -> Prediction:
        """From states (B, N, S), the encoded steps, tasks (B,), the history (B, H, S) and noise (B, G, K)."""


@dataclass(frozen=True)
class Options:
    background: bool = False  # predict in a thread
    delay: int = 0  # simulates `background`: each prediction takes this many control steps
    force: bool = False  # act on input that would be refused
    hold_still: bool | None = None  # None: when finished. True: also when lost. False: never
    trusts_readings: bool = False  # for a simulator, whose state may jump but is never misread


class Runner:
    """Takes and returns values in the dataset's units, and uses the `ActionSpace`'s encoding internally."""

    def __init__(
        self,
        spec: Spec,
        network: Network,
        warn: Callable[[str], None],
        options: Options | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.spec = spec
        self.network = network
        self.listener = listener
        options = options or Options()
        self.options = options
        self.space = ActionSpace.from_json(spec["space"])
        self.guards = Guards(self.space, spec)
        self.follower = Follower(spec, self.guards)
        self.monitor = Monitor(spec, self.space, warn, options.force)
        self.tasks = TaskBook(spec, warn, options.force)
        self._worker = ThreadPoolExecutor(1) if options.background else None
        if options.hold_still and spec["longest_stall"] is None:
            raise BadInput("This policy has no status, so it cannot hold still. Fine-tune it, or remove hold_still.")
        self._interval: int = spec["n_action_steps"]
        if options.background or options.delay:
            # While a chunk is predicted, the robot executes the rest of the last one, so some actions must be left.
            self._interval = min(self._interval, max(1, spec["output"]["shape"][0] // 2))
        self.n_waits = 0  # control steps that had to wait for a chunk, not counting each episode's first
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        if self.listener:
            self.listener.reset()
        self._seed = seed
        self._generators: list[np.random.Generator] = []
        self._states: deque[NDArray[np.float32]] = deque(maxlen=self.spec["n_obs_steps"])
        self._images: deque[Callable[[], Any]] = deque(maxlen=self.spec["n_frames"])
        self._sent: Actions | None = None  # the latest action
        self._queue: Actions = np.zeros((1, 0, 1), np.float32)  # the next actions
        self._pending: Future[Prediction] | None = None
        self.prediction: Prediction | None = None  # the one that the queue comes from
        self._step = 0
        self._asked_at = -self._interval
        self._expected_by = 0.0  # in `time.monotonic` seconds
        self._refused_state: States | None = None  # the last reading, if it was refused
        self._accepted_state: States = np.zeros((1, 0), np.float32)  # the last reading that was accepted
        self._for_robots(1)
        self.monitor.reset()

    def _for_robots(self, n_robots: int) -> None:
        self._trackers = [
            StatusTracker(self.spec["longest_stall"], self.spec["fps"] or ASSUMED_FPS, self.spec["end_error"])
            for _ in range(n_robots)
        ]
        self._histories = [History(self.spec["memory_steps"], self.spec["memory_stride"]) for _ in range(n_robots)]
        self._watches = [SceneWatch(self.monitor.ranges, self.spec["n_action_steps"]) for _ in range(n_robots)]
        self._task_numbers = np.zeros(n_robots, np.int64)
        self._faults = [""] * n_robots  # of each robot's cameras, at the last prediction
        self._is_held = np.zeros(n_robots, bool)
        self._origins: dict[int, States] = {}  # by robot, its state when its episode began
        self._travels = np.zeros(n_robots)

    @property
    def statuses(self) -> list[Status]:
        return [tracker.status for tracker in self._trackers]

    @property
    def steps_to_prediction(self) -> int:
        return int(min(self._asked_at + self._interval - self._step, self._queue.shape[1]))

    @property
    def needs_images(self) -> bool:
        """Whether a prediction will use the images of the next control step."""
        return self.steps_to_prediction < self.spec["n_frames"]

    def act(self, inputs: Inputs) -> Actions:
        """The actions (B, A) for this control step."""
        raw = inputs
        [inputs] = self._admitted([raw])
        self._notice_changes(inputs, n_offered=0)
        if self.listener:
            self.listener.observed(raw)
        self._remember(inputs, self.needs_images)
        self._collect()
        if not self._pending and (self._step >= self._asked_at + self._interval or not self._queue.size):
            self._pending = self._ask(inputs, self._step - self._asked_at)
            self._asked_at = self._step
            self._collect()
        self._advance(1)
        self._expect_a_call(n_actions=1)
        assert self._sent is not None
        return self.space.decode(self._sent)

    def chunk(
        self, recent_inputs: Sequence[Inputs], n_executed: int | None, n_committed: int = 0, from_pose: bool = False
    ) -> Actions:
        """The chunk (B, C, A) from the newest inputs on, for a caller that has sent `n_executed` of the last chunk.

        Its first `n_committed` actions come from the last chunk: the caller sends those before it gets this one.
        If `n_executed` is None, it is estimated from the robot's pose. In that case, and with `from_pose`, the chunk
        starts within the demonstrated lag of the robot.
        """
        raw = recent_inputs[-1]
        recent_inputs = self._admitted(recent_inputs)
        self._pending = None
        state = recent_inputs[-1].state
        reach = self.follower.slack
        if from_pose or n_executed is None:
            reach = np.where(self._is_held[:, None], reach, self.guards.largest_lag)
        if n_executed is None:
            n_executed = self._count_executed(state)
        n_passed = self._step + n_executed - self._asked_at
        self._notice_changes(recent_inputs[-1], n_offered=self._queue.shape[1], n_executed=n_executed)
        observed = [*self._in_between(recent_inputs[0], n_executed - len(recent_inputs)), *recent_inputs]
        for inputs in observed[-self.spec["n_obs_steps"] :]:
            self._remember(inputs, with_images=True)
        prediction = self._ask(recent_inputs[-1], n_passed).result()
        # Advance only now, so that a caller who retries after an error does not advance twice.
        self._advance(n_executed if self._queue.size else 0)
        if self.listener:
            self.listener.observed(raw)
        if self._sent is not None:
            shift = self._near(state, self._sent, reach) - self._sent
            self._sent = self._sent + shift
            self._queue = self._queue + shift[:, None]
        committed = self._queue[:, :n_committed]
        self._asked_at = self._step
        if n_committed := committed.shape[1]:
            sent = self._sent
            self._sent = committed[:, -1]
            self._queue = self._queue[:, n_committed:]
            self._join(prediction, n_committed)
            self._sent = sent
            self._queue = np.concatenate([committed, self._queue], axis=1)
        else:
            self._join(prediction, 0)
        self._expect_a_call(self._queue.shape[1])
        return self.space.decode(self._queue)

    def drop_queue(self) -> None:
        """Predict again at the next control step."""
        self._queue = self._queue[:, :0]
        self._pending = None

    def _count_executed(self, state: States) -> int:
        assumed: int = self.spec["n_action_steps"]
        if not self._queue.size:
            return assumed
        before = self._states[-1]
        sent = self.follower.pose(before, self._queue[:, 0]) if self._sent is None else self._sent
        return self.follower.count_executed(state, before, sent, self._queue, assumed)

    def _expect_a_call(self, n_actions: int) -> None:
        self._expected_by = time.monotonic() + n_actions / (self.spec["fps"] or ASSUMED_FPS) + _PAUSE_SECONDS

    def _notice_changes(self, inputs: Inputs, n_offered: int, n_executed: int = 0) -> None:
        """A new task, or a robot that something else has moved, makes the rest of the last chunk useless."""
        was_moved = self._were_moved(inputs.state, n_offered)
        numbers = self.tasks.numbers(inputs.sentences)
        has_new_task = (numbers != self._task_numbers) & bool(self._states)
        self._task_numbers = numbers
        if self.spec["memory_steps"]:
            self._notice_next_attempts(inputs, self._step + n_executed)
        if not (was_moved | has_new_task).any():
            return
        for robot in np.flatnonzero(has_new_task | (was_moved & ~self._is_held)):
            self._trackers[robot].restart()
        was_put_back = self._were_put_back(was_moved, inputs.state)
        for robot in np.flatnonzero(has_new_task | was_put_back):
            self._histories[robot].clear()
        self._advance(n_executed if self._queue.size else 0)
        if self.listener:
            for robot in np.flatnonzero(was_put_back):
                self.listener.was_put_back(int(robot))
        self.drop_queue()
        if was_moved.any():
            self._states.clear()
            self._images.clear()
            self.monitor.reset()
        if self._sent is not None:
            pose = self.space.short_way(self.guards.at_rest(inputs.state, self._sent), self._sent)
            # A joint within its lag keeps its target, or a gripper would loosen.
            is_elsewhere = was_moved[:, None] & (np.abs(pose - self._sent) > self.guards.largest_lag)
            self._sent = np.where(is_elsewhere, pose, self._sent)

    def _notice_next_attempts(self, inputs: Inputs, step: int) -> None:
        """After a task is finished, a change of the scene clears the policy's memory. A pause alone must not."""
        has_paused = time.monotonic() > self._expected_by
        # A camera on the arm shakes as the arm settles, so it is used only if there is no other.
        mounts = [camera["mount"] for camera in self.spec["cameras"]]
        cameras = [n for n, mount in enumerate(mounts) if mount == "fixed" or "fixed" not in mounts]
        for robot, watch in enumerate(self._watches):
            if not self._trackers[robot].status.is_finished:
                watch.clear()
                continue
            images = [inputs.images[camera][robot] for camera in cameras]
            if has_paused:
                watch.end_settling()
            if watch.sees_a_change(step, inputs.state[robot], images):
                self._histories[robot].clear()

    def _were_put_back(self, was_moved: NDArray[np.bool_], state: States) -> NDArray[np.bool_]:
        """Per robot, whether it was moved to a start pose. Moving it elsewhere counts as help with the same task."""
        if not was_moved.any():
            return was_moved
        target = self._queue[:, 0] if self._sent is None else self._sent
        return was_moved & self.follower.is_at_a_start(state, target)

    def _were_moved(self, state: States, n_offered: int) -> NDArray[np.bool_]:
        """Per robot, whether it is suddenly far from its target. Raises if that may be a bad reading.

        A moved robot would jump if it went on from its last target. Any other would jump if we trusted a bad reading.
        """
        targets = self._queue[:, :n_offered]
        if self._sent is not None:
            targets = np.concatenate([self._sent[:, None], targets], axis=1)
        if not (self._states and targets.size):
            return np.zeros(len(state), bool)
        refused = self._refused_state
        self._refused_state = None
        self._accepted_state = self._states[-1] if refused is None else self._accepted_state
        strays = self.follower.strays(state, self._accepted_state, targets)
        was_moved = np.asarray(strays.any(axis=1))
        if not was_moved.any() or self.options.trusts_readings:
            return was_moved
        pose = self.follower.pose(state, targets[:, 0])
        is_plausible = self.follower.is_at_a_start(state, targets[:, 0]) | (time.monotonic() > self._expected_by)
        if refused is not None:
            refused_pose = self.follower.pose(refused, pose)
            is_plausible |= ~self.follower.strays(state, refused, refused_pose[:, None]).any(axis=1)
        for robot in np.flatnonzero(was_moved & ~is_plausible):
            self._refused_state = state
            joint = int(strays[robot].argmax())
            if self.options.force:
                return was_moved & is_plausible
            raise Refusal(
                f"{self.spec['output']['names'][joint]} reads {pose[robot, joint]:g}, far from where it was sent, so "
                "no action is given. Call the policy again. After a second such reading, or a reset, the robot "
                "continues from that position."
            )
        for moved_state in state[was_moved]:
            self.monitor.admit_state(moved_state)
        return was_moved

    def _near(self, state: States, target: Actions, reach: Actions | None = None) -> Actions:
        """`target`, clipped to within `reach` of the robot. The default `reach` is the robot's largest lag."""
        pose = self.space.short_way(self.guards.at_rest(state, target), target)
        reach = self.follower.slack if reach is None else reach
        return target.clip(pose - reach, pose + reach)

    def _in_between(self, later: Inputs, n_unseen: int) -> list[Inputs]:
        """Inputs for control steps without an observation: linearly interpolated states, and the newer images."""
        if not self._states:
            return []
        backs = range(min(n_unseen, self.spec["n_obs_steps"] - 1), 0, -1)
        step = (later.state - self._states[-1]) / max(1, n_unseen + 1)
        return [later._replace(state=later.state - back * step) for back in backs]

    def _admitted(self, recent_inputs: Sequence[Inputs]) -> list[Inputs]:
        """The inputs, checked, and with their states encoded and their force sensors zeroed."""
        recent_inputs = [inputs._replace(state=self.space.encode_state(inputs.state)) for inputs in recent_inputs]
        size = len(recent_inputs[-1].state)
        self.tasks.numbers(recent_inputs[-1].sentences)
        if self._generators and any(len(inputs.state) != len(self._generators) for inputs in recent_inputs):
            raise BadInput(f"The batch size changed from {len(self._generators)} to {size}. Call reset() in between.")
        if any(len(inputs.state) != size for inputs in recent_inputs):
            raise BadInput(
                "The observations have batches of different sizes. Each observation must cover the same robots."
            )
        if not self._generators:
            self._force_offsets = self.space.force_offsets(recent_inputs[0].state)
        recent_inputs = [inputs._replace(state=inputs.state - self._force_offsets) for inputs in recent_inputs]
        if not self._generators:
            self.monitor.admit(recent_inputs[-1])
            self._generators = [
                np.random.default_rng(None if self._seed is None else self._seed + n) for n in range(size)
            ]
            self._for_robots(size)
        return recent_inputs

    def _remember(self, inputs: Inputs, with_images: bool) -> None:
        # An episode's first observation is repeated for the steps before it.
        self._states.extend([inputs.state] * (1 if self._states else self.spec["n_obs_steps"]))
        if with_images:
            # Copied, because a camera reuses its buffer. Each image is encoded once: here, or by the worker.
            encoded = functools.cache(functools.partial(self.network.encode, [stack.copy() for stack in inputs.images]))
            if not self._worker:
                encoded()
            self._images.extend([encoded] * (1 if self._images else self.spec["n_frames"]))

    def _ask(self, inputs: Inputs, n_passed: int) -> Future[Prediction]:
        """Request a prediction, `n_passed` control steps after the last one."""
        self._faults = self.monitor.camera_faults(inputs, self._asked_at + n_passed)
        noise = np.stack([source.random(self.spec["noise"]["shape"], dtype=np.float32) for source in self._generators])
        states = np.stack(self._states, axis=1)
        images = list(self._images)
        tasks = self._task_numbers
        history = self._extend_histories(inputs, n_passed)
        n_late = round(inputs.age * (self.spec["fps"] or ASSUMED_FPS))

        def predict() -> Prediction:
            prediction = self.network.predict(states, [encoded() for encoded in images], tasks, history, noise)
            if not np.isfinite(prediction.chunk).all():
                raise FloatingPointError(
                    "The policy computed a non-finite action. Its weights are damaged: use another checkpoint."
                )
            return self._without_the_past(prediction, n_late)

        if self._worker:
            return self._worker.submit(predict)
        finished: Future[Prediction] = Future()
        finished.set_result(predict())
        return finished

    def _without_the_past(self, prediction: Prediction, n_late: int) -> Prediction:
        """Skips the actions whose time passed while the observation was on its way. The chunk keeps its length."""
        chunk = prediction.chunk
        if not (n_skipped := min(n_late, chunk.shape[1] - self._interval)):
            return prediction
        rest = self.guards.holding(chunk[:, -1:]).repeat(n_skipped, axis=1)
        offsets = prediction.offsets
        return prediction._replace(
            chunk=np.concatenate([chunk[:, n_skipped:], rest], axis=1),
            offsets=None if offsets is None else np.concatenate([offsets[:, n_skipped:], 0 * rest], axis=1),
        )

    def _extend_histories(self, inputs: Inputs, n_passed: int) -> States:
        """The histories (B, H, S) up to `inputs`. A history does not advance while its robot is held or finished."""
        for robot, history in enumerate(self._histories):
            is_over = self._is_held[robot] or self._trackers[robot].status.is_finished
            history.add(inputs.state[robot], 0 if is_over else n_passed)
        return np.stack([history.states() for history in self._histories])

    def _collect(self) -> None:
        """Use the pending chunk if it is ready. If the queue is empty, wait for it."""
        age = self._step - self._asked_at
        is_ready = self._pending and self._pending.done() and age >= self.options.delay
        if self._pending and (is_ready or not self._queue.size):
            if not is_ready and self._sent is not None:
                self.n_waits += 1
            pending = self._pending
            self._pending = None
            self._join(pending.result(), age)

    def _join(self, prediction: Prediction, n_past: int) -> None:
        planned = prediction.chunk[:, n_past:]
        state = self._states[-1]
        self.prediction = prediction
        self._update_statuses(prediction, state)
        in_range = planned.clip(self.guards.lowest, self.guards.highest)
        if self._sent is None:
            previous = self.guards.at_rest(state, in_range[:, 0])
            blended = planned
        else:
            previous = self._sent
            blended = self.guards.blend(planned, self._queue if self._queue.size else self._sent[:, None])
        rounded = self.guards.rounded(blended)
        slowed = self.guards.slowed(rounded, previous, self._task_numbers)
        fenced = self.guards.fenced(slowed, state)
        self._queue = fenced
        if self._is_held.any():
            # The target follows an arm that is pushed aside. Otherwise the arm would jump back when released.
            held = self.guards.holding(self.guards.towards(self._near(state, previous), previous, planned.shape[1]))
            self._queue = np.where(self._is_held[:, None, None], held, fenced).astype(fenced.dtype)
        if self.listener:
            blended = blended.clip(self.guards.lowest, self.guards.highest)
            changes = {
                "range": (in_range - planned) + (fenced - slowed),
                "blend": blended - self.space.short_way(in_range, blended),
                "rounding": rounded - blended,
                "speed": slowed - self.space.short_way(rounded, slowed),
                "hold": self._queue - fenced,
            }
            first_step = self._asked_at + n_past
            self.listener.planned(GuardedPlan(prediction, first_step, n_past, self._queue, changes, self.statuses))

    def _update_statuses(self, prediction: Prediction, state: States) -> None:
        for robot, tracker in enumerate(self._trackers):
            if tracker.is_new:
                self._origins[robot] = state[robot]
                self._travels[robot] = 0
        moves = state - np.stack([self._origins[robot] for robot in range(len(state))])
        self._travels = np.maximum(self._travels, self.monitor.travel(moves))
        for robot, tracker in enumerate(self._trackers):
            progress = float(prediction.progress[robot])
            novelty = float(prediction.novelty[robot])
            tracker.update(self._asked_at, progress, novelty, self._faults[robot], self._may_end(robot))
            if tracker.is_new:  # It has seen the start of another episode.
                self._histories[robot].clear()
            self._is_held[robot] = self._must_hold(tracker, self._faults[robot])

    def _may_end(self, robot: int) -> bool:
        """Only after the robot has moved, as the start may look like the end, and after its last grasp or release."""
        grips = self.spec["demonstrated"]["final_grips"] if self.spec["demonstrated"] else []
        if self._sent is None or self._travels[robot] < _LEAST_TRAVEL:
            return False
        return all(low <= self._sent[robot, int(column)] <= high for column, low, high in grips)

    def _must_hold(self, tracker: StatusTracker, camera_fault: str) -> bool:
        if camera_fault and not self.options.force:
            return True
        if tracker.status.is_finished:
            return self.options.hold_still is not False
        return tracker.was_lost and bool(self.options.hold_still)

    def _advance(self, n_steps: int) -> None:
        if n_steps:
            if self.listener:
                self.listener.sent(self._step, self._queue[:, :n_steps])
            self._sent = self._queue[:, :n_steps][:, -1]
            self._queue = self._queue[:, n_steps:]
            self._step += n_steps
