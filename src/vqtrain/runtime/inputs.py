"""Validates a robot's raw observation and converts it to arrays."""

from collections.abc import Mapping, Sequence
from time import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .spec import CameraSpec, Spec

# Grey, RGB and RGBA.
CHANNEL_COUNTS = (1, 3, 4)
TASK = "task"
# When the robot's state was read, in `time.time()` seconds. It is optional.
CAPTURED_AT = "captured_at"
_CLOCK_TOLERANCE = 0.1
_OLDEST_SECONDS = 10
# This prefix before the key of a state or a camera names its value at the goal.
GOAL = "goal."


class BadInput(ValueError):
    pass


class Refusal(BadInput):
    """Input that is well formed, but on which the policy would act wrongly."""


class Inputs(NamedTuple):
    """The inputs of one control step."""

    state: NDArray[np.float32]  # (B, S)
    images: list[NDArray[np.uint8]]  # per camera, (B, H, W, 3), not yet resized
    is_batch: bool
    sentences: list[str]  # B of them; empty text where no task is given
    age: float = 0  # in seconds


def read_observation(raw: Mapping[str, Any], spec: Spec) -> Inputs:
    keys = [vector["key"] for vector in spec["states"]] + [camera["key"] for camera in spec["cameras"]]
    if not isinstance(raw, Mapping):
        raise BadInput(f"An observation is a dict with the keys {keys}, not {type(raw).__name__}.")
    if missing := [key for key in keys if key not in raw]:
        raise BadInput(f"The observation lacks {missing}. It has {list(raw)}; the policy needs {keys}.")
    states = [_state(raw[vector["key"]], vector["key"], vector["names"]) for vector in spec["states"]]
    images = [_images(raw[camera["key"]], camera) for camera in spec["cameras"]]

    leading = [state.shape[:-1] for state in states] + [stack.shape[:-3] for stack in images]
    if len(set(leading)) > 1 or leading[0] == (0,):
        sizes = {key: shape[0] if shape else "no batch" for key, shape in zip(keys, leading, strict=True)}
        raise BadInput(f"Give one observation, or a batch of the same size for every key. Got {sizes}.")
    n = leading[0][0] if leading[0] else 1
    state = np.hstack([np.zeros((n, 0), np.float32), *(state.reshape(n, -1) for state in states)])
    sentences = _sentences(raw.get(TASK) if spec["tasks"] else None, n)
    stacks = [stack.reshape(n, *stack.shape[-3:]) for stack in images]
    return Inputs(state, stacks, bool(leading[0]), sentences, _age(raw.get(CAPTURED_AT)))


def _age(captured_at: Any) -> float:
    if captured_at is None:
        return 0
    age = time() - float(_numbers(captured_at, CAPTURED_AT).max())
    if not -_CLOCK_TOLERANCE < age < _OLDEST_SECONDS:
        raise BadInput(
            f"{CAPTURED_AT} says that the observation is {age:.3g} s old. Use the value of time.time(), in double "
            "precision, on a clock that agrees with the policy's computer."
        )
    return max(0, age)


def _sentences(value: Any, n: int) -> list[str]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    given = value if isinstance(value, list | tuple) else [value] * n
    if len(given) != n or not all(isinstance(text, str | bytes | None) for text in given):
        raise BadInput(f"{TASK} must be a sentence, or a list with one for each of the {n} in the batch.")
    return [text.decode(errors="replace") if isinstance(text, bytes) else text or "" for text in given]


def _numbers(value: Any, key: str) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise BadInput(f"{key} must be an array of numbers, not {type(value).__name__}.")
    return array


def _state(value: Any, key: str, names: list[str]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        state = np.atleast_1d(_numbers(value, key)).astype(np.float32)
    if state.ndim > 2 or state.shape[-1] != len(names):
        raise BadInput(f"{key} has shape {state.shape}, not ({len(names)},) or (batch, {len(names)}).")
    if not np.isfinite(state).all():
        name = names[np.argwhere(~np.isfinite(state))[0, -1]]
        raise BadInput(f"{key} holds NaN or infinity in {name}. Check that sensor.")
    return state


def _images(value: Any, camera: CameraSpec) -> NDArray[np.uint8]:
    key = camera["key"]
    height, width = camera["recorded"]
    resized = camera["resized"]
    images = _numbers(value, key)
    shape = images.shape

    def shows_the_scene(size: tuple[int, ...]) -> bool:
        """Accept any resolution with the recorded aspect ratio, down to the smaller of the two sizes."""
        has_the_aspect = size[0] >= min(height, resized[0]) and abs(size[0] * width / height - size[1]) <= 1
        return has_the_aspect or size in ((height, width), tuple(resized))

    if images.ndim in (3, 4) and shape[-1] in CHANNEL_COUNTS and shows_the_scene(shape[-3:-1]):
        pass
    elif images.ndim in (3, 4) and shape[-3] in CHANNEL_COUNTS and shows_the_scene(shape[-2:]):
        images = np.moveaxis(images, -3, -1)
    elif images.ndim in (2, 3) and shows_the_scene(shape[-2:]):
        images = images[..., None]
    else:
        raise BadInput(
            f"{key} has shape {shape}, but was recorded at {height}x{width} (height x width). "
            "Give images of that shape, channels first or last, one or a batch."
        )
    try:
        return as_levels(images, camera["depth_range"])
    except ValueError as error:
        how = "in the dataset's units" if camera["depth_range"] else "as the camera does, in uint8"
        raise BadInput(f"{key} cannot be used: {error}. Give images {how}.") from error


def as_levels(images: NDArray[Any], depth_range: Sequence[float] | None) -> NDArray[np.uint8]:
    """Convert grey, colour or depth images (..., channels), with or without alpha, to uint8 (..., 3)."""
    levels = _depth_levels(images, *depth_range) if depth_range else _as_bytes(images)
    return levels[..., :3] if levels.shape[-1] >= 3 else levels[..., :1].repeat(3, axis=-1)


def is_reading(depths: NDArray[Any]) -> NDArray[np.bool_]:
    """Cameras mark a pixel without a depth reading by 0, NaN, infinity or the largest 16-bit number."""
    return np.asarray(np.isfinite(depths) & (depths > 0) & (depths != 2**16 - 1))


def _depth_levels(depths: NDArray[Any], nearest: float, farthest: float) -> NDArray[np.uint8]:
    """From 1 at `nearest` to 255 at `farthest`, and 0 where there is no reading."""
    if depths.shape[-1] != 1 or depths.dtype == np.uint8:
        raise ValueError("it is an ordinary image, but the policy takes a depth map: one channel, of 16 bits or floats")
    depths = depths.astype(np.float32)
    is_read = is_reading(depths)
    # Catch metres given for millimetres, or the reverse. A real scene's depths never differ by that much.
    if is_read.any() and not farthest / 200 < (usual := np.median(depths[is_read][::7])) < farthest * 50:
        raise ValueError(
            f"its depths are about {usual:g}, but in training they ranged from {nearest:g} to {farthest:g}"
        )
    shares = (np.where(is_read, depths, nearest).clip(nearest, farthest) - nearest) / (farthest - nearest)
    return np.asarray((1 + 254 * shares).round() * is_read, np.uint8)


def _as_bytes(images: NDArray[Any]) -> NDArray[np.uint8]:
    """Integer pixels from 0 to 255, or float pixels from 0 to 1, as uint8."""
    if images.dtype == np.uint8:
        return images
    is_float = images.dtype.kind == "f"
    levels = (images.astype(np.float32) * 255).round() if is_float else images
    if not (levels.min() >= 0 and levels.max() <= 255):
        rule = "floats must be from 0 to 1" if is_float else "integers must be from 0 to 255"
        raise ValueError(f"its pixel values range from {images.min():g} to {images.max():g}, but {rule}")
    return levels.astype(np.uint8)
