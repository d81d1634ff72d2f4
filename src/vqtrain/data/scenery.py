"""What a camera's images show about it: whether it moves, and the background behind the moving objects.

An image tensor is (3, H, W) here, in floats from 0 to 255.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.config.features import Camera, Mount
from vqtrain.data.dataset import Dataset, Split
from vqtrain.errors import UsageError, did_you_mean

_EPISODES_FOR_A_MOUNT = 9
_IMAGES_PER_EPISODE = 9
_IMAGES_FOR_A_SCENE = 101
# An edge is a step of this many levels. It has moved where a pixel changes by this share of the step.
_EDGE = 15
_MOVED = 0.3
# In an episode, up to half of a fixed camera's edges were seen to move, and 0.8 or more of a wrist camera's.
_MAX_MOVED_EDGES = 0.65
# At least this share of an image counts as edges, or else one object that crosses a bare table would be all of them.
_FEWEST_EDGES = 0.5
# Colours that are fewer levels apart than this may be one surface.
_SAME_COLOUR = 20
# A pixel shows the scene if it has the same colour in this share of the images.
_STEADY_SHARE = 0.6


class Scene(NamedTuple):
    image: Tensor
    tolerance: Tensor  # (1, H, W): how far from `image` a pixel varies while nothing is in front of it


def as_image_tensors(images: NDArray[np.uint8], device: torch.device | str = "cpu") -> Tensor:
    return torch.from_numpy(images).to(device, non_blocking=True).movedim(-1, -3).contiguous().float()


def difference(first: Tensor, second: Tensor) -> Tensor:
    """Each pixel's largest difference in any colour, as (..., 1, H, W)."""
    return (first - second).abs_().amax(dim=-3, keepdim=True)


def relit(image: Tensor, like: Tensor) -> Tensor:
    """`image` with the exposure and tint of `like`."""
    floor = 8  # Keeps the noise of black pixels out of the ratios.
    ratios = (like[:, ::4, ::4] + floor) / (image[:, ::4, ::4] + floor)
    # Each channel's median. Along an axis, CUDA has no deterministic one.
    gains = torch.stack([channel.median() for channel in ratios]).clamp(0.6, 1.6)
    return (image + floor) * gains[:, None, None] - floor


def _edges(images: Tensor) -> Tensor:
    """The range of levels around each pixel, as (..., 1, H, W)."""
    return (F.max_pool2d(images, 3, 1, 1) + F.max_pool2d(-images, 3, 1, 1)).amax(dim=-3, keepdim=True)


def _share_of_edges_moved(pixels: NDArray[np.uint8]) -> float:
    """Compares edges, because a plain table looks the same from everywhere."""
    images = F.adaptive_avg_pool2d(as_image_tensors(pixels), (48, 64))
    usual = images.median(dim=0).values
    edges = _edges(images).amax(dim=0)
    changes = torch.stack([difference(image, relit(usual, image)) for image in images]).amax(dim=0)
    moved = (changes > _MOVED * edges)[edges > _EDGE]
    return float(moved.sum()) / max(len(moved), _FEWEST_EDGES * edges.numel())


def find_mounts(dataset: Dataset) -> list[Mount]:
    """Judged within episodes, so a camera that was bumped between two recordings is still a fixed one."""
    episodes = list(dataset.episodes.values())
    shares = []
    for timesteps in episodes[:: len(episodes) // _EPISODES_FOR_A_MOUNT + 1]:
        sampled = np.linspace(timesteps[0], timesteps[-1], _IMAGES_PER_EPISODE, dtype=int)
        shares.append([_share_of_edges_moved(images) for images in dataset.images_at(sampled)])
    mounts: list[Mount] = ["moving" if share > _MAX_MOVED_EDGES else "fixed" for share in np.median(shares, axis=0)]
    # A goal's image never changes within an episode, so it takes the mount of the camera that it is from.
    return [mounts[place] for place in dataset.camera_sources]


def with_mounts(dataset: Dataset, is_fixed: dict[str, bool] | bool | None) -> list[Camera]:
    """The dataset's cameras, each with its mount: from `is_fixed`, else from a trained policy, else from its images."""
    keys = [dataset.cameras[place].key for place in dataset.camera_sources]
    given = dict.fromkeys(keys, is_fixed) if isinstance(is_fixed, bool) else is_fixed or {}
    for key in given.keys() - keys:
        raise UsageError(
            f"--policy.fixed_cameras names {key}, but the cameras are: {', '.join(keys) or 'none'}."
            + did_you_mean(key, keys)
        )
    cameras = []
    for camera, key, found in zip(dataset.cameras, keys, find_mounts(dataset), strict=True):
        mount = camera.mount or found
        if key in given:
            mount = "fixed" if given[key] else "moving"
        cameras.append(replace(camera, mount=mount))
    return cameras


def find_scenes(split: Split) -> list[Scene]:
    timesteps = split.training_timesteps[
        np.linspace(0, len(split.training_timesteps) - 1, _IMAGES_FOR_A_SCENE, dtype=int)
    ]
    return [
        (_most_common_colour if camera.mount == "moving" else _steady_scene)(as_image_tensors(images))
        for camera, images in zip(split.dataset.cameras, split.dataset.images_at(timesteps), strict=True)
    ]


def _most_common_colour(images: Tensor) -> Scene:
    """For a moving camera, only the colour of the table stays the same."""
    colours = images[..., ::4, ::4].transpose(0, 1).flatten(1).T
    candidates, voters = (colours[:: len(colours) // count + 1] for count in (200, 5000))
    votes = (torch.cdist(candidates, voters, p=torch.inf) < _SAME_COLOUR).sum(dim=1)
    image = candidates[votes.argmax(), :, None, None].expand_as(images[0]).contiguous()
    return Scene(image, torch.full_like(image[:1], 1.5 * _SAME_COLOUR))


def _steady_scene(images: Tensor) -> Scene:
    scene = images.median(dim=0).values
    deviations = torch.stack([difference(image, relit(scene, image)) for image in images])
    # As tight as the noise allows, or an object of nearly the table's colour would be mistaken for the table.
    tolerance = (4 + 2.5 * F.avg_pool2d(deviations.median(dim=0).values, 3, 1, 1)).clamp(max=_SAME_COLOUR)
    is_known = (deviations < _SAME_COLOUR).float().mean(dim=0) >= _STEADY_SHARE
    # Where objects often are, the median may show one of them, so fill in the scene from the surrounding pixels.
    while is_known.any() and not is_known.all():
        sums = F.avg_pool2d(scene * is_known, 5, 1, 2)
        counts = F.avg_pool2d(is_known.float(), 5, 1, 2)
        scene = torch.where(is_known, scene, sums / counts.clamp(min=1e-6))
        is_known = counts > 0
    return Scene(scene, tolerance)
