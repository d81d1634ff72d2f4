"""Checks of a camera's image. A check is ignored if the policy's training images fail it too.

A saved policy lists the faults to ignore by their exact text. Rewording a fault's text breaks that match.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import thumbnails
from .inputs import GOAL
from .packing import unpack
from .scene import Scene, edges_of
from .spec import CameraRecord, CameraSpec

Image = NDArray[np.uint8]

# In levels of 255. A covered camera has less contrast than this, and less than half of the lowest recorded contrast.
_BLANK_BELOW = 3
# The scene counts as missing below this share of its worst match in training.
_LEAST_MATCH = 0.25
# A camera was moved if its scene matches this well at a large shift, and by the margin better than without a shift.
_SURE_MATCH = 0.45
_MARGIN = 0.12
# For a policy that stores no record of a camera.
_UNKNOWN: CameraRecord = {"lines": "", "least_match": 0, "least_contrast": 0, "still_travel": 0.2, "excused": []}


class Fault(NamedTuple):
    key: str
    text: str
    is_sure: bool = True


def is_black(image: Image) -> bool:
    return bool(image.max() < thumbnails.BLACK_BELOW)


def contrast(view: thumbnails.View) -> float:
    return float(view.std(axis=(0, 1)).max())


class CameraChecks:
    def __init__(self, cameras: list[CameraSpec], first_views: list[list[int]], records: list[CameraRecord]) -> None:
        self.cameras = cameras
        self.records = records or [_UNKNOWN] * len(cameras)
        self._usual = {
            camera["key"]: thumbnails.as_view(view) for camera, view in zip(cameras, first_views, strict=True)
        }
        self._scenes = [Scene(unpack(record["lines"])) if record["lines"] else None for record in self.records]

    def at_the_start(self, images: list[Image]) -> Iterator[Fault]:
        """At most one fault for each camera, the most specific."""
        views = [
            thumbnails.thumbnail(image, len(usual)) for image, usual in zip(images, self._usual.values(), strict=True)
        ]
        are_swapped = list(map(thumbnails.has_swapped_colours, views, self._usual.values()))
        for index, (camera, image, view) in enumerate(zip(self.cameras, images, views, strict=True)):
            key = camera["key"]
            others = {
                name: usual for name, usual in self._usual.items() if name.removeprefix(GOAL) != key.removeprefix(GOAL)
            }
            swapped = "has its red and blue swapped: probably BGR, as OpenCV gives it. Convert it to RGB"
            causes = [
                self._blankness(index, image, view),
                swapped if are_swapped[index] else None,
                thumbnails.other_cause(view, self._usual[key], others),
                self._displacement(index, image),
            ]
            if text := self._first_not_excused(index, causes):
                # A moving camera may see nothing but a new cloth, while the others show that the colours are right.
                is_doubtful = text == swapped and camera["mount"] == "moving" and False in are_swapped
                yield Fault(key, text, not is_doubtful)

    def during_episode(self, index: int, image: Image) -> str | None:
        """The checks that apply during an episode. A moving camera may then see anything, such as a close object."""
        causes = [self._blankness(index, image, thumbnails.thumbnail(image))]
        if self.cameras[index]["mount"] == "fixed":
            causes.append(self._displacement(index, image))
        return self._first_not_excused(index, causes)

    def _first_not_excused(self, index: int, causes: list[str | None]) -> str | None:
        return next((cause for cause in causes if cause and cause not in self.records[index]["excused"]), None)

    def _blankness(self, index: int, image: Image, view: thumbnails.View) -> str | None:
        if is_black(image):
            was_lit = self._usual[self.cameras[index]["key"]].max() > 2 * thumbnails.BLACK_BELOW
            return "is black. Check that the camera is on and uncovered" if was_lit else None
        if contrast(view) < min(_BLANK_BELOW, self.records[index]["least_contrast"] / 2):
            return "is blank. Check that the camera is uncovered"
        return None

    def _displacement(self, index: int, image: Image) -> str | None:
        if (scene := self._scenes[index]) is None or is_black(image):
            return None
        match = scene.match(edges_of(image))
        if self.cameras[index]["mount"] == "fixed" and match.shifted > max(_SURE_MATCH, match.in_place + _MARGIN):
            return "shows its scene far from where it was in training. Move the camera back"
        if match.in_place < _LEAST_MATCH * self.records[index]["least_match"]:
            return (
                "does not show the scene that it showed in training. Check that it is the right camera, and uncovered"
            )
        return None
