"""Causes that a fixed camera's first image shows: a changed scene, or an object where none ever started."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.config.features import Camera
from vqtrain.data.scenery import as_image_tensors, difference, relit
from vqtrain.diagnosis.attempt import Cause
from vqtrain.policy.camera_shift import ShiftFinder

# In levels of 255.
_OTHER_COLOUR = 30
_SAME_COLOUR = 20
# Each is added to `_MARGIN` times the most that a demonstration differs from the others.
_MARGIN = 1.5
_SHIFT_FLOOR = 1.0  # pixels
_LIGHT_FLOOR = 0.05  # the logarithm of a gain
_AREA_FLOOR = 0.0005  # a share of the image
# A larger change is more than a moved object.
_LARGEST_OBJECT = 0.04
_MOST_COLOURS = 4000
# A colour belongs to the task's objects if they show it in this share of the demonstrations.
_USUAL_SHARE = 0.5
# Something new is one of those objects if this share of its pixels has their colours.
_OBJECT_SHARE = 0.8
_KEEP_THE_SCENE = "Restore the scene, or record some episodes in the new one and fine-tune."


class FirstImages:
    def __init__(self, camera: Camera, images: NDArray[np.uint8]) -> None:
        """`images` (B, H, W, 3) are the first of each demonstration."""
        self._camera = camera
        self._shift_finder = ShiftFinder(camera.resized)
        self._shift_finder.fit(torch.from_numpy(images))
        pixels = as_image_tensors(images)
        self._usual = pixels.median(dim=0).values
        self._images = torch.stack([relit(image, self._usual) for image in pixels])
        self._most_shift = _MARGIN * max(map(self._shift, pixels)) + _SHIFT_FLOOR
        self._most_light = _MARGIN * max(map(self._light, pixels)) + _LIGHT_FLOOR
        is_own = torch.eye(len(images), dtype=torch.bool)
        areas = [self._unseen(self._images[n], self._images[~own]).float().mean() for n, own in enumerate(is_own)]
        # Not the largest, since one demonstration may have had a hand in view.
        self._most_area = _MARGIN * float(np.quantile(areas, 0.9)) + _AREA_FLOOR

    def _shift(self, image: Tensor) -> float:
        return float(self._shift_finder(image.permute(1, 2, 0)[None]).norm())

    def _light(self, image: Tensor) -> float:
        return float(((image + 8) / (self._usual + 8)).flatten(1).median(dim=1).values.log().abs().max())

    def _unseen(self, image: Tensor, others: Tensor) -> Tensor:
        """Per pixel, whether no other image has its colour there. Single lines of pixels do not count."""
        is_unseen = (difference(image, others).amin(dim=0) > _OTHER_COLOUR).float()
        return -F.max_pool2d(-is_unseen, 3, 1, 1)[0] > 0

    def _belong_to_objects(self, colours: Tensor) -> Tensor:
        """For colours (n, 3), whether what moves between the demonstrations usually has them."""
        colours = colours[:: len(colours) // _MOST_COLOURS + 1]
        has_colour = []
        for image in self._images:
            objects = image[:, difference(image, self._usual)[0] > _OTHER_COLOUR].T
            objects = objects[:: len(objects) // _MOST_COLOURS + 1]
            has_colour.append((torch.cdist(colours, objects, p=torch.inf) < _SAME_COLOUR).any(dim=1))
        return torch.stack(has_colour).float().mean(dim=0) >= _USUAL_SHARE

    def cause(self, first: NDArray[np.uint8]) -> Cause | None:
        key = self._camera.key
        image = as_image_tensors(first)
        if self._shift(image) > self._most_shift:
            return Cause("scene", f"The camera {key} has moved. Move it back, or record with it there and fine-tune.")
        is_unseen = self._unseen(relit(image, self._usual), self._images)
        area = float(is_unseen.float().mean())
        if area > _LARGEST_OBJECT:
            return Cause("scene", f"{area:.0%} of what {key} sees is unlike any demonstration. {_KEEP_THE_SCENE}")
        if area > self._most_area:
            if self._belong_to_objects(relit(image, self._usual)[:, is_unseen].T).float().mean() > _OBJECT_SHARE:
                text = f"No demonstration starts like this: {key} sees an object in a new place."
                return Cause(
                    "start",
                    f"{text} Put the object where it was in the demonstrations, or record episodes with it in the new "
                    "place.",
                )
            return Cause("scene", f"{key} sees something that is not in any demonstration. {_KEEP_THE_SCENE}")
        if self._light(image) > self._most_light:
            return Cause("scene", f"The light in {key} differs from that in the demonstrations. {_KEEP_THE_SCENE}")
        return None
