"""An exported policy, run with onnxruntime and NumPy alone. It needs Python 3.10 or later."""

import hashlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from .controller import Controller
from .guards import States
from .inputs import BadInput
from .prediction import Prediction
from .runner import Options, Runner
from .spec import Spec


class _Graph:
    def __init__(self, session: Any, spec: Spec) -> None:
        self.session = session
        self.spec = spec

    def encode(self, images: list[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
        return images

    def predict(
        self, states: States, steps: list[Any], tasks: NDArray[np.int64], history: States, noise: NDArray[np.float32]
    ) -> Prediction:
        spec = self.spec
        ends = np.cumsum([len(vector["names"]) for vector in self.spec["states"]], dtype=int)
        # The graph takes images for every observed step, and reads the newest.
        steps = steps[:1] * (spec["n_obs_steps"] - len(steps)) + steps
        cameras = [np.stack(images, axis=1) for images in zip(*steps, strict=True)]
        values = [*np.split(states, ends, axis=-1)[:-1], *cameras, noise]
        if spec["tasks"]:
            values.append(tasks[:, None])
        if spec["memory_steps"]:
            values.append(history)
        names = [graph_input.name for graph_input in self.session.get_inputs()]
        by_robot = zip(*values, strict=True)
        outputs = [self.session.run(None, dict(zip(names, inputs, strict=True))) for inputs in by_robot]
        return Prediction(*map(np.stack, zip(*outputs, strict=True)))


class OnnxPolicy(Controller):
    """Has the same checks, guards and actions as vqtrain's `Policy`. `folder` is the exported folder."""

    def __init__(
        self,
        folder: str | Path,
        *,
        background: bool = False,
        force: bool = False,
        hold_still: bool | None = None,
        limit_rate: bool = True,
        providers: Sequence[Any] | None = None,
        threads: int | None = None,
    ) -> None:
        """`providers` are ONNX Runtime's execution providers. `threads` defaults to the number of cores."""
        spec = json.loads(Path(folder, "policy.json").read_bytes())
        path = Path(folder, "policy.onnx")
        if spec["sha256"] != hashlib.sha256(content := path.read_bytes()).hexdigest():
            raise BadInput(f"{path} is damaged: it does not match its checksum. Copy the export again.")
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads or 0
        self.session = onnxruntime.InferenceSession(content, settings, providers or ["CPUExecutionProvider"])
        options = Options(background=background, force=force, hold_still=hold_still)
        super().__init__(Runner(spec, _Graph(self.session, spec), _warn, options), limit_rate)


def _warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)
