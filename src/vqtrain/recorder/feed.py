"""The running episode, as lines of JSON that another process can follow. The file is removed once it is saved."""

import base64
import io
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vqtrain.recorder.layout import CHUNK, CODES, IS_NEW_PLAN, KEYPOINTS, PROBABILITIES, Row

_IMAGES = "images"
_LARGEST_WIDTH = 400
_PLAN_COLUMNS = (CHUNK, CODES, PROBABILITIES, KEYPOINTS)


def jpeg(image: NDArray[np.uint8]) -> bytes:
    content = io.BytesIO()
    Image.fromarray(image).save(content, "JPEG", quality=85)
    return content.getvalue()


def feed_line(row: Row, images: dict[str, NDArray[np.uint8]]) -> bytes:
    """To keep it small, only a step with a new plan has the plan and the images."""
    if not row[IS_NEW_PLAN]:
        row = {key: value for key, value in row.items() if key not in _PLAN_COLUMNS}
    elif images:
        strides = {key: image.shape[1] // _LARGEST_WIDTH + 1 for key, image in images.items()}
        small = {key: image[:: strides[key], :: strides[key]] for key, image in images.items()}
        row = row | {_IMAGES: {key: base64.b64encode(jpeg(image)).decode() for key, image in small.items()}}
    return json.dumps(row, default=lambda array: array.tolist()).encode() + b"\n"


class FeedReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._position = 0

    def new_rows(self) -> Iterator[tuple[Row, dict[str, NDArray[np.uint8]]]]:
        """The file is open only briefly, because Windows could not remove it otherwise."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._position)
                complete_lines = file.read().split(b"\n")[:-1]
        except FileNotFoundError:
            return
        for line in complete_lines:
            self._position += len(line) + 1
            row = json.loads(line)
            files = {key: io.BytesIO(base64.b64decode(text)) for key, text in row.pop(_IMAGES, {}).items()}
            yield row, {key: np.asarray(Image.open(file)) for key, file in files.items()}
