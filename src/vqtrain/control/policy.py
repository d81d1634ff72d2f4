"""The `Policy` that a robot runs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vqtrain import console
from vqtrain.control.description import describe
from vqtrain.control.network import TorchNetwork
from vqtrain.device import choose_device
from vqtrain.errors import RunError, UsageError
from vqtrain.policy.model import VQBeT
from vqtrain.policy.weights import load_model
from vqtrain.portable.guards import Actions
from vqtrain.portable.inputs import BadInput, Tick, read_observation
from vqtrain.portable.runner import Runner


@contextlib.contextmanager
def our_errors() -> Iterator[None]:
    """The portable code knows only Python's own exceptions."""
    try:
        yield
    except BadInput as error:
        raise UsageError(str(error)) from None
    except FloatingPointError as error:
        raise RunError(str(error)) from None


def _as_array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


class Policy:
    """A trained policy: raw observations in, actions in the dataset's units out. Make one with `from_pretrained`."""

    def __init__(self, model: VQBeT, background: bool = False) -> None:
        self._model = model
        self._runner = Runner(describe(model), TorchNetwork(model), console.warn, background)

    @property
    def fps(self) -> float | None:
        """The rate at which to call `select_action`. None for a policy of LeRobot's making, which does not say."""
        return self._model.features.fps

    @property
    def action_names(self) -> list[str]:
        return self._model.features.action_names

    @property
    def tasks(self) -> list[str]:
        """The sentences that an observation's "task" can be. Empty if the policy ignores that key."""
        return list(self._runner.spec["tasks"])

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_id: str | Path,
        device: str | torch.device | None = "auto",
        *,
        temperature: float | None = None,
        n_action_steps: int | None = None,
        n_skipped_actions: int | None = None,
        limit_range: bool | None = None,
        limit_speed: bool | None = None,
        blend_chunks: bool | None = None,
        background: bool = False,
    ) -> "Policy":
        """Load a run, a checkpoint, a policy folder or a Hub id, of vqtrain's or LeRobot's making.

        `temperature=0` makes the policy greedy.
        The three guards are as the policy was saved unless given. With `background`, plans are made in a thread.
        """
        chosen = choose_device(str(device or "auto")).device
        model = load_model(
            path_or_hub_id,
            bet_softmax_temperature=temperature,
            n_action_steps=n_action_steps,
            n_skipped_actions=n_skipped_actions,
            limit_range=limit_range,
            limit_speed=limit_speed,
            blend_chunks=blend_chunks,
        ).to(chosen)
        return cls(model, background)

    def reset(self, seed: int | None = None) -> None:
        """Start an episode. With a seed the actions repeat; a batch's element i takes `seed + i`."""
        self._runner.reset(seed)

    def select_action(self, observation: Mapping[str, Any]) -> Any:
        """The action for this tick: (A,) for one observation, (B, A) for a batch.

        It is a tensor if the observation holds tensors, and a NumPy array otherwise.
        """
        with our_errors():
            tick = self._read(observation)
            if len(tick.state) == 1:  # A larger batch is of simulators, which keep their own time.
                self._runner.monitor.time_tick()
            return self._like(observation, tick, self._runner.act(tick))

    def predict_action_chunk(
        self,
        observation: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        n_executed: int | None = None,
        n_committed: int = 0,
    ) -> Any:
        """The guarded actions from this tick on: (steps, A), or (B, steps, A) for a batch.

        A list gives the latest ticks' observations, oldest first. `n_executed` is how many actions of the last chunk
        were sent since (unset: `n_action_steps`), and `n_committed` how many more will be before this one is used.
        """
        observations = list(observation) if isinstance(observation, list | tuple) and observation else [observation]
        n_executed = self._model.config.n_executed_actions if n_executed is None else n_executed
        if min(n_executed, n_committed) < 0:
            raise UsageError("n_executed and n_committed count actions, so neither can be negative.")
        with our_errors():
            ticks = [self._read(one) for one in observations]
            return self._like(observations[-1], ticks[-1], self._runner.chunk(ticks, n_executed, n_committed))

    def _read(self, observation: Any) -> Tick:
        if isinstance(observation, Mapping):
            keys = self._model.features.input_keys
            observation = {key: _as_array(value) if key in keys else value for key, value in observation.items()}
        return read_observation(observation, self._runner.spec)

    def _like(self, observation: Any, tick: Tick, actions: Actions) -> Any:
        actions, given = actions if tick.is_batch else actions[0], observation[self._model.features.input_keys[0]]
        return torch.from_numpy(actions).to(given.device) if isinstance(given, Tensor) else actions
