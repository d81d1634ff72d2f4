"""Frames as a small computer sends them: compressed, or padded to a square by openpi's client."""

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
    return observation | {
        c["key"]: _unpadded(_decoded(observation[c["key"]], c), c) for c in cameras if c["key"] in observation
    }


def _decoded(value: Any, camera: CameraSpec) -> Any:
    if not (
        isinstance(value, bytes) or (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.uint8)
    ):
        return value
    try:
        with Image.open(io.BytesIO(bytes(value)), formats=("JPEG", "PNG")) as image:
            if image.height * image.width > _MOST_PIXELS:
                raise ValueError(f"it has {image.height}x{image.width} pixels")
            image.draft("RGB", (camera["resized"][1], camera["resized"][0]))  # A JPEG decodes faster at half its size.
            return np.asarray(image if camera["depth_range"] else image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(
            f"{camera['key']} is no whole JPEG or PNG ({first_line(error)}). Send one, or an array."
        ) from error


def _unpadded(image: Any, camera: CameraSpec) -> Any:
    (height, width) = camera["recorded"]
    shape = list(getattr(image, "shape", []))
    if len(shape) == 3 and shape[0] == 3 and shape[1] == shape[2] > 3:
        image = np.moveaxis(image, 0, -1)
        shape = [*shape[1:], 3]
    if not (len(shape) == 3 and shape[0] == shape[1] and height != width):
        return image
    tall, wide = (int(side * shape[0] / max(height, width)) for side in (height, width))
    top = (shape[0] - tall) // 2
    left = (shape[1] - wide) // 2
    # A frame that was stretched or cut to a square has no black bars, and is refused for its shape.
    bar = image[:top] if top else image[:, :left]
    return image[top : top + tall, left : left + wide] if bar.size and bar.mean() < 2 else image
