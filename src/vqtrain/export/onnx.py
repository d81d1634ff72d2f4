"""One stateless ONNX graph, from raw observations to a chunk of actions."""

import logging
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqtrain import runtime
from vqtrain.control.description import action_bounds, describe
from vqtrain.errors import RunError, UsageError, import_extra
from vqtrain.files import json_bytes, sha256
from vqtrain.pixels import resampled
from vqtrain.policy.model import VQBeT
from vqtrain.runtime.inputs import TASK

GRAPH = "policy.onnx"
DESCRIPTION = "policy.json"
LOOP = "onnx_policy"
_NOISE = "noise"
_HISTORY = "history"
_OUTPUTS = ["action_chunk", "progress", "strangeness"]  # The last one is the novelty score.
_TRIALS = 4
# As a share of each action column's spread.
_TOLERANCE = 2e-3


class _Graph(nn.Module):
    def __init__(self, model: VQBeT) -> None:
        super().__init__()
        self.model = model
        self.lowest, self.highest = action_bounds(model)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Takes each state (N, S), each camera's images (N, H, W, 3), noise (G, K), any task (1,) and any history."""
        model = self.model
        n_states = len(self.model.features.states)
        history = None
        if model.history:
            history = inputs[-1][None]
            inputs = inputs[:-1]
        task = None
        if model.task:
            task = inputs[-1]
            inputs = inputs[:-1]
        states = inputs[:n_states]
        stacks = inputs[n_states:-1]
        noise = inputs[-1]
        state = torch.cat(states, dim=-1) if states else noise.new_zeros(model.config.n_obs_steps, 0)
        # Always resized, so that the graph accepts any image size.
        sizes = [camera.resized for camera in model.features.cameras]
        newest = slice(-model.config.n_frames, None)
        encoded = model.encode_images(
            [resampled(stack[newest], size)[None] for stack, size in zip(stacks, sizes, strict=True)]
        )
        outputs = model.plan(state[None], encoded, task, history, noise[None])
        chunk, progress, novelty = (output[0] for output in outputs[:3])
        return torch.minimum(torch.maximum(chunk, self.lowest), self.highest), progress, novelty


def _example(model: VQBeT, seed: int) -> list[Tensor]:
    """Typical inputs: states within their statistics, and images with smooth shapes in them."""
    config = model.config
    features = model.features
    generator = torch.Generator().manual_seed(seed)
    scaler = model.state.scaler
    state = scaler.undo(2 * torch.rand(config.n_obs_steps, len(scaler.spread), generator=generator) - 1)
    inputs = [state[:, list(features.state_columns(vector.key))] for vector in features.states]
    for camera in features.cameras:
        blobs = F.interpolate(
            torch.rand(config.n_obs_steps, 3, 7, 9, generator=generator), camera.recorded, mode="bilinear"
        )
        inputs.append((255 * blobs).byte().permute(0, 2, 3, 1).contiguous())
    inputs.append(torch.rand(config.vqvae_n_layers, config.vqvae_n_embed, generator=generator))
    if features.takes_task:
        inputs.append(torch.tensor([seed % (1 + len(features.tasks))]))
    if config.memory_steps:
        history = scaler.undo(2 * torch.rand(config.memory_steps, len(scaler.spread), generator=generator) - 1)
        inputs.append(history[:, : len(features.state_names)].contiguous())
    return inputs


def _copy_loop(folder: Path) -> None:
    shutil.copytree(Path(runtime.__file__).parent, folder, ignore=shutil.ignore_patterns("__pycache__"))
    with (folder / "__init__.py").open("a") as file:
        file.write("\nfrom .onnx_policy import OnnxPolicy\n")


def write_onnx(folder: Path, model: VQBeT) -> float:
    """Returns the largest difference from PyTorch, in the dataset's units."""
    runtime = import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    extra_inputs = [_NOISE]
    if model.task:
        extra_inputs.append(TASK)
    if model.history:
        extra_inputs.append(_HISTORY)
    if taken := {*extra_inputs, *_OUTPUTS, TASK} & set(model.features.input_keys):
        raise UsageError(
            f"The ONNX graph reserves the name {taken.pop()}. Train again with --rename_map to rename that feature."
        )
    graph = _Graph(model).eval()
    names = [*model.features.input_keys, *extra_inputs]
    example = _example(model, 0)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        options: dict[str, Any] = {"input_names": names, "output_names": _OUTPUTS, "opset_version": 18}
        any_size = dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC)
        options["dynamic_shapes"] = (tuple(any_size if value.dtype == torch.uint8 else None for value in example),)
        program = torch.onnx.export(graph, tuple(example), dynamo=True, verbose=False, **options)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this installation.
    program.save(folder / GRAPH, external_data=False)
    (folder / DESCRIPTION).write_bytes(json_bytes({**describe(model)} | {"sha256": sha256(folder / GRAPH)}))
    _copy_loop(folder / LOOP)

    session = runtime.InferenceSession(folder / GRAPH, providers=["CPUExecutionProvider"])
    largest = 0.0
    for seed in range(1, 1 + _TRIALS):
        inputs = _example(model, seed)
        wanted = graph(*inputs)[0].detach()
        found = session.run(None, {name: value.numpy() for name, value in zip(names, inputs, strict=True)})[0]
        gap = (torch.from_numpy(found) - wanted).abs()
        if not (gap <= _TOLERANCE * model.targets.scaler.spread + 1e-6 * wanted.abs()).all():
            raise RunError(
                f"The ONNX graph's actions differ from PyTorch's by {gap.max():g}, so nothing was exported. Try the "
                "onnx, onnxscript and onnxruntime versions listed in constraints.txt."
            )
        largest = max(largest, float(gap.max()))
    return largest
