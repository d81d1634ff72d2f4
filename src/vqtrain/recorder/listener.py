"""Records a runner's episodes. The robot's thread only copies each observation, and another thread does the rest."""

import atexit
import functools
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, time

from vqtrain import console
from vqtrain.errors import UsageError, first_line
from vqtrain.recorder.folder import RecordingFolder
from vqtrain.recorder.layout import Layout
from vqtrain.recorder.rows import Observed, Tracks
from vqtrain.runtime.guards import Actions
from vqtrain.runtime.inputs import Inputs
from vqtrain.runtime.listener import GuardedPlan

# Of images that wait to be written. Beyond that they are dropped, and the numbers are still recorded.
_MOST_WAITING_BYTES = 256e6
# A reset waits this long for its episode to be saved, so that a crash just after it loses nothing.
_RESET_SECONDS = 1.0
_CLOSE_SECONDS = 60.0


class Recorder:
    def __init__(self, root: str | Path, layout: Layout, policy: str, n_action_steps: int) -> None:
        """`policy` is its `policy_digest`."""
        self._folder = RecordingFolder(Path(root).expanduser().absolute())
        try:
            self._folder.create(layout)
        except OSError as error:
            raise UsageError(f"Cannot record in {root}: {error.strerror or error}. Choose another folder.") from error
        self._tracks = Tracks(self._folder, layout, policy)
        self._n_action_steps = n_action_steps
        self._observed: Observed | None = None
        self._plans: list[GuardedPlan] = []
        self._has_rows = False
        # The wall clock may be adjusted at any time, so it is read only once.
        self._clock_offset = time() - perf_counter()
        # Each of these two is written by one thread.
        self._bytes_given = 0
        self._bytes_written = 0
        self._has_dropped_images = False
        self._has_stopped = False
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="recorder", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def observed(self, inputs: Inputs) -> None:
        if self._has_stopped:
            return
        now = self._clock_offset + perf_counter()
        is_behind = self._has_rows and self._bytes_given - self._bytes_written > _MOST_WAITING_BYTES
        if is_behind and not self._has_dropped_images:
            self._has_dropped_images = True
            console.warn("The recorder cannot keep up, so it repeats some images. The disk or the CPU is too slow.")
        images = [] if is_behind else [stack.copy(order="K") for stack in inputs.images]
        self._observed = Observed(now, inputs._replace(images=images))

    def planned(self, plan: GuardedPlan) -> None:
        if not self._has_stopped:
            self._plans.append(plan)

    def sent(self, first_step: int, actions: Actions) -> None:
        if not self._has_stopped:
            self._bytes_given += _size_of(self._observed)
            self._work.put(functools.partial(self._add, self._observed, self._plans, first_step, actions))
            self._has_rows = True
        self._observed = None
        self._plans = []

    def was_put_back(self, robot: int) -> None:
        if not self._has_stopped:
            self._work.put(functools.partial(self._tracks.end_one, robot))

    def reset(self) -> None:
        if self._observed and self._plans:
            # A caller that takes whole chunks never says how much of its last one it executed.
            self.sent(self._plans[-1].first_step, self._plans[-1].actions[:, : self._n_action_steps])
        self._observed = None
        self._plans = []
        if self._has_rows and not self._has_stopped:
            self._has_rows = False
            is_saved = threading.Event()
            self._work.put(self._tracks.end)
            self._work.put(is_saved.set)
            is_saved.wait(_RESET_SECONDS)

    def close(self) -> None:
        """Save the running episode, and record no more."""
        atexit.unregister(self.close)
        self.reset()
        self._work.put(None)
        self._thread.join(_CLOSE_SECONDS)
        self._has_stopped = True

    def _add(self, observed: Observed | None, plans: list[GuardedPlan], first_step: int, actions: Actions) -> None:
        self._tracks.add(observed, plans, first_step, actions)
        self._bytes_written += _size_of(observed)

    def _write(self) -> None:
        try:
            while work := self._work.get():
                work()
        except Exception as error:  # Nothing that goes wrong here may stop the robot.
            self._has_stopped = True
            self._work = queue.SimpleQueue()
            for track in self._tracks.robots:
                track.discard()
            console.warn(
                f"Recording in {self._folder.root} has stopped: {getattr(error, 'strerror', '') or first_line(error)}. "
                "The robot continues, and the earlier episodes are kept. Free some space, and start the policy again."
            )


def _size_of(observed: Observed | None) -> int:
    return sum(stack.nbytes for stack in observed.inputs.images) if observed else 0
