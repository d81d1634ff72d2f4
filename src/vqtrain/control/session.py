"""One client's episodes. Its word on what it has sent is not trusted: each reply starts where the robot really is."""

import dataclasses
import time
from typing import Any

import numpy as np

from vqtrain import console
from vqtrain.control import wire
from vqtrain.control.frames import as_recorded
from vqtrain.control.network import TorchNetwork
from vqtrain.control.policy import our_errors
from vqtrain.errors import UsageError
from vqtrain.policy.model import VQBeT
from vqtrain.portable.guards import States
from vqtrain.portable.inputs import TASK, Tick, read_observation
from vqtrain.portable.runner import Options, Runner
from vqtrain.portable.spec import Spec

# openpi's clients do not say when an episode ends. One that stays silent this long past its actions has.
_SILENT_SECONDS = 2.0
# A joint may lie this many of its largest steps beyond its demonstrated lag, and still be on its way.
_SLACK_STEPS = 2


class Session:
    def __init__(self, model: VQBeT, spec: Spec, options: Options | None = None) -> None:
        self.spec, self._warnings = spec, list[str]()
        with our_errors():
            self._runner = Runner(spec, TorchNetwork(model), self._warnings.append, options)
        self._expected_by = 0.0
        self._doubted: States | None = None  # the last reading, if it was refused

    def answer(self, message: bytes | str) -> bytes:
        request, began, horizon = wire.unpack(message), time.monotonic(), self.spec["n_action_steps"]
        n_executed = _whole_number(request, "n_executed", horizon)
        request.setdefault(TASK, request.get("prompt"))  # openpi's word for it
        history = request.get("history", [])
        if not isinstance(history, list):
            raise UsageError("history must be a list of the observations just before this one, oldest first.")
        with our_errors():
            observations = [*history, request][-self.spec["n_obs_steps"] :]
            ticks = [read_observation(as_recorded(one, self.spec["cameras"]), self.spec) for one in observations]
            if any(tick.is_batch for tick in ticks):
                raise UsageError("The observation has a batch axis. Send one robot's, and open a connection for each.")
            is_silent = began > self._expected_by and "n_executed" not in request
            if _whole_number(request, "reset", 0) or self._was_moved(ticks[-1], max(n_executed, horizon)) or is_silent:
                self._runner.reset(_whole_number(request, "seed", None))
            actions = self._runner.chunk(ticks, n_executed, from_pose=True)[0, :horizon]
        self._expected_by = time.monotonic() + horizon / (self.spec["fps"] or 10) + _SILENT_SECONDS
        reply = {"actions": actions, "status": dataclasses.asdict(self._runner.statuses[0])}
        reply["server_timing"] = {"infer_ms": 1000 * (time.monotonic() - began)}
        for warning in self._warnings:
            console.warn(warning)
        packed = wire.pack(reply | ({"warnings": "\n".join(self._warnings)} if self._warnings else {}))
        self._warnings.clear()
        return packed

    def _was_moved(self, tick: Tick, n_actions: int) -> bool:
        """Whether something else than the last reply has moved the robot. Raises where that may be a bad reading.

        Going on from the last reply would make a moved robot jump, and starting from a bad reading any other.
        """
        if not (expectation := self._runner.expectation(n_actions)):
            return False
        (before, targets), space, guards = expectation, self._runner.space, self._runner.guards
        state, slack = space.encode_state(tick.state), guards.largest_lag + _SLACK_STEPS * guards.usual_step

        def pose_of(reading: States) -> States:
            return space.short_way(space.pose(reading, targets[:, 0]), targets[:, 0]).ravel()

        def is_off(places: States) -> np.ndarray:
            return np.asarray(np.abs(pose_of(state) - pose_of(state).clip(*np.sort(places, axis=0)[[0, -1]])) > slack)

        doubted, self._doubted = self._doubted, None
        if not (strays := is_off(np.vstack([pose_of(before), targets[0]]))).any():
            return False
        known = self.spec["demonstrated"]
        starts = [np.array([end], np.float32) for end in known.get("starts", [])] if known else []
        is_home = starts and not is_off(np.vstack(list(map(pose_of, starts)))).any()
        if is_home or (doubted is not None and not is_off(pose_of(doubted)[None]).any()):
            return True
        self._doubted, joint = state, int(strays.argmax())
        raise UsageError(
            f"{self.spec['output']['names'][joint]} reads {pose_of(state)[joint]:g}, far from where it was sent, so no "
            "action is given. Ask again: a second such reading starts an episode there, as does reset=true."
        )


def _whole_number(request: dict[Any, Any], key: str, default: Any) -> Any:
    """However a bridge from another language packs it."""
    if key not in request:
        return default
    value = np.asarray(request[key]) if isinstance(request[key], int | float | np.ndarray) else np.asarray(-1)
    if not (value.size == 1 and value.dtype.kind in "biuf" and value.item() >= 0 and value.item() % 1 == 0):
        raise UsageError(f"{key} must be a whole number, from 0{', or true' * (key == 'reset')}.")
    return int(value.item())
