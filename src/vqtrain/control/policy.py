"""The `Policy` that a robot runs."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vqtrain import console
from vqtrain.control.description import describe
from vqtrain.control.network import TorchNetwork
from vqtrain.control.recording import recorder_for
from vqtrain.device import device_for_a_robot, one_at_a_time
from vqtrain.errors import RunError, UsageError
from vqtrain.policy.model import VQBeT
from vqtrain.policy.weights import load_model
from vqtrain.runtime.controller import Controller
from vqtrain.runtime.guards import Actions
from vqtrain.runtime.inputs import BadInput, Inputs
from vqtrain.runtime.runner import Options, Runner


@contextlib.contextmanager
def our_errors() -> Iterator[None]:
    """Convert the runtime's exceptions to vqtrain's. The runtime cannot import those."""
    try:
        yield
    except BadInput as error:
        raise UsageError(str(error)) from None
    except FloatingPointError as error:
        raise RunError(str(error)) from None


def _as_array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    with one_at_a_time(value):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)


class Plan(NamedTuple):
    """What the network predicted, before the guards. Chunks are in the dataset's units."""

    chunk: NDArray[np.float32]  # (steps, A)
    codes: NDArray[np.int64]  # (n_layers,)
    probabilities: NDArray[np.float32]  # (n_layers, n_codes), before the temperature
    offsets: NDArray[np.float32]  # (steps, A): the chunk minus what its codes decode to


class Policy(Controller):
    """A trained policy: raw observations in, actions in the dataset's units out. Make one with `from_pretrained`.

    An action is a tensor if the observation holds tensors, and a NumPy array otherwise.
    """

    def __init__(
        self, model: VQBeT, options: Options | None = None, limit_rate: bool = True, record: str | Path | None = None
    ) -> None:
        self._model = model
        self._recorder = recorder_for(model, record)
        with our_errors():
            super().__init__(
                Runner(describe(model), TorchNetwork(model), console.warn, options, self._recorder), limit_rate
            )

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
        force: bool = False,
        hold_still: bool | None = None,
        limit_rate: bool = True,
        record: str | Path | None = None,
    ) -> "Policy":
        """Load a run, a checkpoint, a policy folder or a Hub id, trained by vqtrain or by LeRobot.

        `temperature=0` makes the policy greedy.
        The three guards keep their saved settings unless they are given.
        With `background`, chunks are predicted in a thread. `force` acts on input that would be refused.
        The robot holds still once the task is finished. `hold_still=True` also stops it once the policy is lost, and
        `hold_still=False` lets it run on. With `limit_rate=False`, `select_action` never waits for a fast loop.
        `record` is a folder in which each episode is saved, at the next `reset`, at `close`, or when the program ends.
        """
        chosen = device_for_a_robot(str(device or "auto"))
        model = load_model(
            path_or_hub_id,
            force,
            bet_softmax_temperature=temperature,
            n_action_steps=n_action_steps,
            n_skipped_actions=n_skipped_actions,
            limit_range=limit_range,
            limit_speed=limit_speed,
            blend_chunks=blend_chunks,
        ).to(chosen)
        return cls(model, Options(background=background, force=force, hold_still=hold_still), limit_rate, record)

    def close(self) -> None:
        """Save the episode that is being recorded, and record no more."""
        if self._recorder:
            self._recorder.close()

    @property
    def plans(self) -> list[Plan]:
        """The plan that each robot of a batch is executing. Empty before an episode's first action."""
        prediction = self._runner.prediction
        if prediction is None:
            return []
        assert prediction.codes is not None and prediction.probabilities is not None and prediction.offsets is not None
        chunks = self._runner.space.decode(prediction.chunk)
        return list(map(Plan, chunks, prediction.codes, prediction.probabilities, prediction.offsets))

    @property
    def plan(self) -> Plan | None:
        """The plan of the first robot."""
        return next(iter(self.plans), None)

    select_action = our_errors()(Controller.select_action)
    predict_action_chunk = our_errors()(Controller.predict_action_chunk)

    def _read(self, observation: Any) -> Inputs:
        if isinstance(observation, Mapping):
            keys = self._model.features.input_keys
            observation = {key: _as_array(value) if key in keys else value for key, value in observation.items()}
        return super()._read(observation)

    def _like(self, observation: Any, inputs: Inputs, actions: Actions) -> Any:
        actions = actions if inputs.is_batch else actions[0]
        given = observation[self._model.features.input_keys[0]]
        if not isinstance(given, Tensor):
            return actions
        with one_at_a_time(given):
            return torch.from_numpy(actions).to(given.device)
