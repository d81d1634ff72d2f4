"""The methods that a robot calls to run a policy. They are the same for PyTorch and ONNX Runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

from .guards import Actions
from .inputs import BadInput, Inputs, read_observation
from .pacing import Pacer
from .runner import Runner
from .status import Status

Observed = Mapping[str, Any]


class Controller:
    def __init__(self, runner: Runner, limit_rate: bool = True) -> None:
        self._runner = runner
        self.spec = runner.spec
        self._pacer = Pacer(self.fps, runner.monitor.warn) if self.fps and limit_rate else None

    @property
    def fps(self) -> float | None:
        """The rate at which to call `select_action`. None for a policy trained by LeRobot, which does not store it."""
        return self.spec["fps"]

    @property
    def action_names(self) -> list[str]:
        return list(self.spec["output"]["names"])

    @property
    def tasks(self) -> list[str]:
        """The sentences that an observation's "task" can be. Empty if the policy ignores that key."""
        return list(self.spec["tasks"])

    @property
    def status(self) -> Status:
        """The status of the episode. In a batch, that of the first robot."""
        return self._runner.statuses[0]

    @property
    def statuses(self) -> list[Status]:
        """The status of each robot in a batch."""
        return self._runner.statuses

    @property
    def needs_images(self) -> bool:
        """Whether the next `select_action` is due to plan. Otherwise the last images may be given again."""
        return self._runner.needs_images

    def hold(self, last_action: Actions) -> Actions:
        """The action that stops the robot. The next `select_action` plans anew."""
        self._runner.drop_queue()
        return self._runner.guards.holding(last_action)

    def reset(self, seed: int | None = None) -> None:
        """Start an episode. A seed makes the actions reproducible; element i of a batch uses `seed + i`."""
        self._runner.reset(seed)
        if self._pacer:
            self._pacer.reset(may_be_simulated=seed is not None)

    def select_action(self, observation: Observed) -> Any:
        """The action for this control step: (A,) for one observation, (B, A) for a batch."""
        inputs = self._read(observation)
        pacer = self._pacer if len(inputs.state) == 1 else None  # A larger batch comes from simulators.
        if pacer:
            pacer.before_step()
        actions = self._like(observation, inputs, self._runner.act(inputs))
        if pacer:
            pacer.after_step()
        return actions

    def predict_action_chunk(
        self, observation: Observed | Sequence[Observed], *, n_executed: int | None = None, n_committed: int = 0
    ) -> Any:
        """The guarded actions from this control step on: (steps, A), or (B, steps, A) for a batch.

        A list holds the observations of the latest control steps, oldest first. `n_executed` is how many actions of the
        last chunk have been sent. It defaults to `n_action_steps`, unless the robot's pose shows another number.
        `n_committed` is how many more will be sent before this chunk is used.
        """
        observations = list(observation) if isinstance(observation, list | tuple) and observation else [observation]
        if min(n_executed or 0, n_committed) < 0:
            raise BadInput("n_executed and n_committed count actions, so neither can be negative.")
        recent_inputs = [self._read(recent) for recent in observations]
        chunk = self._runner.chunk(recent_inputs, n_executed, n_committed)
        return self._like(observations[-1], recent_inputs[-1], chunk)

    def _read(self, observation: Any) -> Inputs:
        return read_observation(observation, self.spec)

    def _like(self, observation: Any, inputs: Inputs, actions: Actions) -> Any:
        return actions if inputs.is_batch else actions[0]
