"""What a camera's frames say of it: whether it moves, and what lies behind the things that do.

A picture is (3, H, W) here, in floats from 0 to 255.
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
_FRAMES_OF_EACH = 9
_FRAMES_FOR_A_SCENE = 101
# An edge is a step of this many levels. It has moved where a pixel changes by this share of the step.
_EDGE = 15
_MOVED = 0.3
# In an episode, up to half of a fixed camera's edges were seen to move, and 0.8 or more of a wrist camera's.
_MOST_MOVED_EDGES = 0.65
# At least this share of a frame counts as edges, or a lone thing that crosses a bare table would be all of them.
_FEWEST_EDGES = 0.5
# Colours that are fewer levels apart than this may be one surface.
_SAME_COLOUR = 20
# A pixel shows the scene if it has the same colour in this share of the frames.
_STEADY_SHARE = 0.6


class Scene(NamedTuple):
    picture: Tensor
    tolerance: Tensor  # (1, H, W): how far from `picture` a pixel strays while nothing is in front of it


def as_pictures(frames: NDArray[np.uint8], device: torch.device | str = "cpu") -> Tensor:
    return torch.from_numpy(frames).to(device, non_blocking=True).movedim(-1, -3).contiguous().float()


def difference(first: Tensor, second: Tensor) -> Tensor:
    """Each pixel's largest difference in any colour, as (..., 1, H, W)."""
    return (first - second).abs_().amax(dim=-3, keepdim=True)


def relit(picture: Tensor, like: Tensor) -> Tensor:
    """`picture` in the exposure and tint of `like`."""
    floor = 8  # Keeps the noise of black pixels out of the ratios.
    ratios = (like[:, ::4, ::4] + floor) / (picture[:, ::4, ::4] + floor)
    # Each channel's median. Along an axis, CUDA has no deterministic one.
    gains = torch.stack([channel.median() for channel in ratios]).clamp(0.6, 1.6)
    return (picture + floor) * gains[:, None, None] - floor


def _edges(pictures: Tensor) -> Tensor:
    """The range of levels around each pixel, as (..., 1, H, W)."""
    return (F.max_pool2d(pictures, 3, 1, 1) + F.max_pool2d(-pictures, 3, 1, 1)).amax(dim=-3, keepdim=True)


def _share_of_edges_moved(frames: NDArray[np.uint8]) -> float:
    """Edges, since a plain table looks the same from everywhere."""
    pictures = F.adaptive_avg_pool2d(as_pictures(frames), (48, 64))
    usual = pictures.median(dim=0).values
    edges = _edges(pictures).amax(dim=0)
    changes = torch.stack([difference(picture, relit(usual, picture)) for picture in pictures]).amax(dim=0)
    moved = (changes > _MOVED * edges)[edges > _EDGE]
    return float(moved.sum()) / max(len(moved), _FEWEST_EDGES * edges.numel())


def find_mounts(dataset: Dataset) -> list[Mount]:
    """Judged within episodes, so a camera that was bumped between two recordings is still a fixed one."""
    episodes = list(dataset.episodes.values())
    shares = [
        list(
            map(
                _share_of_edges_moved,
                dataset.images_at(np.linspace(timesteps[0], timesteps[-1], _FRAMES_OF_EACH, dtype=int)),
            )
        )
        for timesteps in episodes[:: len(episodes) // _EPISODES_FOR_A_MOUNT + 1]
    ]
    mounts: list[Mount] = ["moving" if share > _MOST_MOVED_EDGES else "fixed" for share in np.median(shares, axis=0)]
    # A goal's frame never changes within an episode, so it takes the mount of the camera that it is from.
    return [mounts[place] for place in dataset.camera_sources]


def with_mounts(dataset: Dataset, is_fixed: dict[str, bool] | bool | None) -> list[Camera]:
    """The dataset's cameras, with the mount that `is_fixed` gives each, else a trained policy's, else its frames'."""
    keys = [dataset.cameras[place].key for place in dataset.camera_sources]
    given = dict.fromkeys(keys, is_fixed) if isinstance(is_fixed, bool) else is_fixed or {}
    for key in given.keys() - keys:
        raise UsageError(
            f"--policy.fixed_cameras names {key}, but the cameras are: {', '.join(keys) or 'none'}."
            + did_you_mean(key, keys)
        )
    return [
        replace(camera, mount=(camera.mount or found) if key not in given else "fixed" if given[key] else "moving")
        for camera, key, found in zip(dataset.cameras, keys, find_mounts(dataset), strict=True)
    ]


def find_scenes(split: Split) -> list[Scene]:
    timesteps = split.training_timesteps[
        np.linspace(0, len(split.training_timesteps) - 1, _FRAMES_FOR_A_SCENE, dtype=int)
    ]
    return [
        (_commonest_colour if camera.mount == "moving" else _steady_scene)(as_pictures(frames))
        for camera, frames in zip(split.dataset.cameras, split.dataset.images_at(timesteps), strict=True)
    ]


def _commonest_colour(pictures: Tensor) -> Scene:
    """All that stays put for a moving camera is the colour of the table."""
    colours = pictures[..., ::4, ::4].transpose(0, 1).flatten(1).T
    candidates, voters = (colours[:: len(colours) // count + 1] for count in (200, 5000))
    votes = (torch.cdist(candidates, voters, p=torch.inf) < _SAME_COLOUR).sum(dim=1)
    picture = candidates[votes.argmax(), :, None, None].expand_as(pictures[0]).contiguous()
    return Scene(picture, torch.full_like(picture[:1], 1.5 * _SAME_COLOUR))


def _steady_scene(pictures: Tensor) -> Scene:
    scene = pictures.median(dim=0).values
    strays = torch.stack([difference(picture, relit(scene, picture)) for picture in pictures])
    # As tight as the noise allows, or an object of nearly the table's colour would be taken for the table.
    tolerance = (4 + 2.5 * F.avg_pool2d(strays.median(dim=0).values, 3, 1, 1)).clamp(max=_SAME_COLOUR)
    is_known = (strays < _SAME_COLOUR).float().mean(dim=0) >= _STEADY_SHARE
    # Where things often lie, the median may show one of them, so the scene is grown in from around.
    while is_known.any() and not is_known.all():
        sums, counts = (F.avg_pool2d(part, 5, 1, 2) for part in (scene * is_known, is_known.float()))
        scene = torch.where(is_known, scene, sums / counts.clamp(min=1e-6))
        is_known = counts > 0
    return Scene(scene, tolerance)
