"""One client's episodes. Each reply starts at the robot's real pose, whatever the client has executed or dropped."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import numpy as np

from vqtrain import console
from vqtrain.control import wire
from vqtrain.control.images import as_recorded
from vqtrain.control.network import TorchNetwork
from vqtrain.control.policy import our_errors
from vqtrain.control.recording import recorder_for
from vqtrain.errors import UsageError
from vqtrain.policy.model import VQBeT
from vqtrain.runtime.inputs import TASK, Inputs, read_observation
from vqtrain.runtime.runner import Options, Runner
from vqtrain.runtime.spec import Spec


class Session:
    def __init__(self, model: VQBeT, spec: Spec, options: Options | None = None, record: Path | None = None) -> None:
        self.spec = spec
        self._warnings = list[str]()
        self._recorder = recorder_for(model, record)
        with our_errors():
            self._runner = Runner(spec, TorchNetwork(model), self._warnings.append, options, self._recorder)

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()

    def answer(self, message: bytes | str) -> bytes:
        request = wire.unpack(message)
        began = time.perf_counter()
        horizon = self.spec["n_action_steps"]
        n_executed = _whole_number(request, "n_executed", None)
        request.setdefault(TASK, request.get("prompt"))  # openpi's name for the task
        history = request.get("history", [])
        if not isinstance(history, list):
            raise UsageError("history must be a list of the observations just before this one, oldest first.")
        with our_errors():
            observations = [*history, request][-self.spec["n_obs_steps"] :]
            recent_inputs = [self._read(observation) for observation in observations]
            if any(inputs.is_batch for inputs in recent_inputs):
                raise UsageError(
                    "The observation has a batch axis. Send one robot's observation, and open a separate connection "
                    "for each robot."
                )
            if _whole_number(request, "reset", 0):
                self._runner.reset(_whole_number(request, "seed", None))
            actions = self._runner.chunk(recent_inputs, n_executed, from_pose=True)[0, :horizon]
        reply = {"actions": actions, "status": dataclasses.asdict(self._runner.statuses[0])}
        reply["server_timing"] = {"infer_ms": 1000 * (time.perf_counter() - began)}
        for warning in self._warnings:
            console.warn(warning)
        if self._warnings:
            reply["warnings"] = "\n".join(self._warnings)
        packed = wire.pack(reply)
        self._warnings.clear()
        return packed

    def _read(self, observation: Any) -> Inputs:
        return read_observation(as_recorded(observation, self.spec["cameras"]), self.spec)


def _whole_number(request: dict[Any, Any], key: str, default: Any) -> Any:
    """Accepts a bool, a float or a one-element array too, because clients in other languages pack numbers that way."""
    if key not in request:
        return default
    value = np.asarray(request[key]) if isinstance(request[key], int | float | np.ndarray) else np.asarray(-1)
    if not (value.size == 1 and value.dtype.kind in "biuf" and value.item() >= 0 and value.item() % 1 == 0):
        alternative = ", or true" if key == "reset" else ""
        raise UsageError(f"{key} must be a whole number, from 0{alternative}.")
    return int(value.item())
