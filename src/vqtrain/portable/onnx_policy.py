"""An exported policy, run with onnxruntime and NumPy alone."""

import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from .guards import Actions
from .inputs import BadInput, Spec, read_observation
from .runner import Runner


class _Graph:
    def __init__(self, path: Path, spec: Spec) -> None:
        content = path.read_bytes()
        if spec["sha256"] != hashlib.sha256(content).hexdigest():
            raise BadInput(f"{path} is damaged: it does not match its checksum. Copy the export again.")
        self.session, self.spec = onnxruntime.InferenceSession(content), spec

    def encode(self, frames: list[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
        return frames

    def predict(
        self, states: NDArray[np.float32], steps: list[Any], tasks: NDArray[np.int64], noise: NDArray[np.float32]
    ) -> Actions:
        spec, ends = self.spec, np.cumsum([len(vector["names"]) for vector in self.spec["states"]], dtype=int)
        # The graph takes frames for every observed step, and reads the newest.
        steps = steps[:1] * (spec["n_obs_steps"] - len(steps)) + steps
        values = [
            *np.split(states, ends, axis=-1)[:-1],
            *(np.stack(own, axis=1) for own in zip(*steps, strict=True)),
            noise,
            tasks[:, None],
        ]
        names = [item.name for item in self.session.get_inputs()]
        return np.stack(
            [self.session.run(None, dict(zip(names, one, strict=False)))[0] for one in zip(*values, strict=True)]
        )


class OnnxPolicy:
    """Checks, guards and acts as vqtrain's `Policy` does. `folder` is the export's."""

    def __init__(self, folder: str | Path, *, background: bool = False) -> None:
        self.spec = json.loads(Path(folder, "policy.json").read_bytes())
        self.fps, self.action_names = self.spec["fps"], self.spec["output"]["names"]
        graph = _Graph(Path(folder, "policy.onnx"), self.spec)
        self.session = graph.session
        self._runner = Runner(self.spec, graph, lambda text: print(f"Warning: {text}", file=sys.stderr), background)
        # The graph resizes from the recorded size alone.
        self._accepted = self.spec | {"cameras": [camera | {"resized": None} for camera in self.spec["cameras"]]}

    def reset(self, seed: int | None = None) -> None:
        """Start an episode. With a seed the actions repeat."""
        self._runner.reset(seed)

    def select_action(self, observation: Mapping[str, Any]) -> Actions:
        """The action for this tick: (A,) for one observation, (B, A) for a batch."""
        tick = read_observation(observation, self._accepted)
        if len(tick.state) == 1:
            self._runner.monitor.time_tick()
        actions = self._runner.act(tick)
        return actions if tick.is_batch else np.asarray(actions[0])
