"""From a robot's raw observation to checked tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vqtrain.config.features import Camera, Features, Vector
from vqtrain.errors import UsageError
from vqtrain.pixels import CHANNEL_COUNTS, as_bytes, as_rgb


class Tick(NamedTuple):
    """One step's inputs. `Policy` stacks several into an `Observation`."""

    state: Tensor  # (B, S)
    frames: list[Tensor]  # per camera, uint8 (B, H, W, 3), not yet resized
    is_batch: bool


def read_observation(raw: Mapping[str, Any], features: Features) -> Tick:
    if not isinstance(raw, Mapping):
        raise UsageError(f"An observation is a dict with the keys {features.input_keys}, not {type(raw).__name__}.")
    if missing := [key for key in features.input_keys if key not in raw]:
        raise UsageError(
            f"The observation lacks {missing}. It has {list(raw)}; the policy needs {features.input_keys}."
        )
    states = [_state(raw[vector.key], vector) for vector in features.states]
    frames = [_frames(raw[camera.key], camera) for camera in features.cameras]

    leading = [tuple(state.shape[:-1]) for state in states] + [tuple(stack.shape[:-3]) for stack in frames]
    if len(set(leading)) > 1 or leading[0] == (0,):
        sizes = {
            key: shape[0] if shape else "no batch" for key, shape in zip(features.input_keys, leading, strict=True)
        }
        raise UsageError(f"Give one observation, or a batch of the same size for every key. Got {sizes}.")
    n = leading[0][0] if leading[0] else 1
    state = torch.cat([state.reshape(n, -1).cpu() for state in states], dim=1) if states else torch.zeros(n, 0)
    return Tick(state, [stack.reshape(n, *stack.shape[-3:]) for stack in frames], bool(leading[0]))


def _tensor(value: Any, key: str) -> Tensor:
    try:
        # A copy: arrays from cameras are often read-only, reversed (BGR to RGB) or reused.
        return value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{key} must be an array of numbers, not {type(value).__name__}.") from error


def _state(value: Any, vector: Vector) -> Tensor:
    state: Tensor = torch.atleast_1d(_tensor(value, vector.key)).float()
    if state.ndim > 2 or state.shape[-1] != vector.width:
        raise UsageError(
            f"{vector.key} has shape {tuple(state.shape)}, not ({vector.width},) or (batch, {vector.width})."
        )
    if not state.isfinite().all():
        column = int(state.isfinite().logical_not().nonzero()[0, -1])
        raise UsageError(f"{vector.key} holds NaN or infinity in {vector.names[column]}. Check that sensor.")
    return state


def _frames(value: Any, camera: Camera) -> Tensor:
    frames = _tensor(value, camera.key)
    shape = tuple(frames.shape)

    def shows_the_scene(size: tuple[int, ...]) -> bool:
        """Any resolution of the recorded aspect ratio will do."""
        height, width = camera.recorded
        has_the_aspect = size[0] >= camera.resized[0] and abs(size[0] * width / height - size[1]) <= 1
        return has_the_aspect or size in (camera.recorded, camera.resized)

    if frames.ndim in (3, 4) and shape[-1] in CHANNEL_COUNTS and shows_the_scene(shape[-3:-1]):
        pass
    elif frames.ndim in (3, 4) and shape[-3] in CHANNEL_COUNTS and shows_the_scene(shape[-2:]):
        frames = frames.movedim(-3, -1)
    elif frames.ndim in (2, 3) and shows_the_scene(shape[-2:]):
        frames = frames[..., None]
    else:
        raise UsageError(
            f"{camera.key} has shape {shape}, but was recorded at {camera.recorded[0]}x{camera.recorded[1]} (height x "
            "width). Give frames of that shape, channels first or last, one or a batch."
        )
    try:
        return as_rgb(as_bytes(frames))
    except ValueError as error:
        raise UsageError(f"{camera.key} cannot be used: {error}. Give frames as the camera does, in uint8.") from error
