"""Single images, as files or as arrays of any layout."""

import io

import numpy as np
from PIL import Image, UnidentifiedImageError
from xxhash import xxh3_64_intdigest

from vqtrain.data.frames.frame_file import Pixels, check_size
from vqtrain.errors import first_line
from vqtrain.runtime.inputs import CHANNEL_COUNTS

_CODECS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM")


def decode_image(file: bytes, is_depth: bool) -> Pixels:
    """Keeps the top eight bits of a 16-bit image, unless it is a depth map. Raises ValueError if it is damaged."""
    try:
        with Image.open(io.BytesIO(file), formats=_CODECS) as image:
            check_size(image.height, image.width)
            if image.mode.startswith("I") and not is_depth:
                return np.asarray(np.asarray(image) >> 8, np.uint8)[..., None]
            return np.array(image)[..., None] if image.mode[0] in "IF" else np.array(image.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "unknown format" if isinstance(error, UnidentifiedImageError) else first_line(error)
        raise ValueError(f"the image is damaged ({reason})") from error


def arrange_image(values: Pixels) -> Pixels:
    """To (H, W, channels), from channels first, last or absent. Whole floats above 1 are read as 0 to 255."""
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim != 3 or not (values.shape[0] in CHANNEL_COUNTS or values.shape[2] in CHANNEL_COUNTS):
        raise ValueError(f"an array of shape {values.shape} is not an image")
    if values.dtype.kind == "f" and 1 < values.max() < np.inf and (values == values.round()).all():
        values = values.astype(np.int64)
    values = np.array(values if values.shape[2] in CHANNEL_COUNTS else np.moveaxis(values, 0, 2))
    check_size(*values.shape[:2])
    return values


def cell_digest(cell: object) -> int:
    """The digest of a stored image: bytes or an array. Anything else cannot be decoded, and so is never cached."""
    if isinstance(cell, np.ndarray):
        return xxh3_64_intdigest(cell.tobytes(), xxh3_64_intdigest(f"{cell.dtype} {cell.shape}".encode()))
    return xxh3_64_intdigest(cell) if isinstance(cell, bytes) else 0


def holds_depths(pixels: Pixels) -> bool:
    """With eight bits or three channels it is only a rendering of depths, and is used like any other image."""
    return pixels.shape[2] == 1 and pixels.dtype != np.uint8
