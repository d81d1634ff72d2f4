"""Restores images that a client sent compressed, or that openpi's client padded to a square."""

import io
from typing import Any

import numpy as np
from PIL import Image

from vqtrain.errors import UsageError, first_line
from vqtrain.runtime.spec import CameraSpec

_MOST_PIXELS = 2**25


def as_recorded(observation: Any, cameras: list[CameraSpec]) -> Any:
    if not isinstance(observation, dict):
        return observation
    restored = dict(observation)
    for camera in cameras:
        key = camera["key"]
        if key in observation:
            restored[key] = _unpadded(_decoded(observation[key], camera), camera)
    return restored


def _decoded(value: Any, camera: CameraSpec) -> Any:
    is_byte_array = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.uint8
    if not (isinstance(value, bytes) or is_byte_array):
        return value
    try:
        with Image.open(io.BytesIO(bytes(value)), formats=("JPEG", "PNG")) as image:
            if image.height * image.width > _MOST_PIXELS:
                raise ValueError(f"it has {image.height}x{image.width} pixels")
            image.draft("RGB", (camera["resized"][1], camera["resized"][0]))  # A JPEG decodes faster at half its size.
            return np.asarray(image if camera["depth_range"] else image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(
            f"{camera['key']} is not a complete JPEG or PNG ({first_line(error)}). Send one, or an array."
        ) from error


def _unpadded(image: Any, camera: CameraSpec) -> Any:
    height, width = camera["recorded"]
    shape = list(getattr(image, "shape", []))
    if len(shape) == 3 and shape[0] == 3 and shape[1] == shape[2] > 3:
        image = np.moveaxis(image, 0, -1)
        shape = [*shape[1:], 3]
    if not (len(shape) == 3 and shape[0] == shape[1] and height != width):
        return image
    tall, wide = (int(side * shape[0] / max(height, width)) for side in (height, width))
    top = (shape[0] - tall) // 2
    left = (shape[1] - wide) // 2
    # An image that was stretched or cropped to a square has no black bars. It is refused later for its shape.
    bar = image[:top] if top else image[:, :left]
    return image[top : top + tall, left : left + wide] if bar.size and bar.mean() < 2 else image
