"""Image augmentation for a frozen encoder: lighting, camera shift, distractor objects and repainted surfaces.

It runs before the images are encoded and cached (see `feature_cache/`), so it is not one of the transforms in
`method.py`. An encoder that is trained gets the random crop and colour jitter of `noise.py` instead.

Only the background is repainted or covered. Objects that move keep their colour, because a task may name it.
Random numbers are drawn on the host, so they are the same on every device. Pixels are changed on the image's device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from vqtrain.config.features import Camera
from vqtrain.data.scenery import Scene, as_image_tensors, difference, find_scenes, relit
from vqtrain.learning import settings
from vqtrain.learning.order import generator
from vqtrain.learning.setup import Setup


@dataclass(frozen=True)
class Augmentation:
    """Which kinds of change to apply. The generator that is passed with an image decides their details."""

    light: bool = False
    shift: bool = False
    objects: bool = False
    paint: bool = False

    @classmethod
    def for_training(cls, random: Generator, camera: Camera, shift: bool) -> "Augmentation":
        """A camera on the arm gets less: it is rarely bumped, sees little of the table, and precision depends on it."""
        mount = camera.mount or "fixed"
        if mount == "fixed" and random.random() < settings.LIGHTING_ONLY_SHARE:
            return cls(light=True)
        return cls(
            light=True,
            shift=shift and mount == "fixed",
            objects=random.random() < settings.OBJECT_PROBABILITY[mount],
            paint=random.random() < settings.PAINT_PROBABILITY[mount],
        )

    def change_stack(self, images: Tensor, camera: Camera, scene: Scene, source: Callable[[], Generator]) -> None:
        """Augment one sample's images (F, H, W, 3) in place, all equally: `source` must repeat the same generator."""
        for image in images:
            image.copy_(self(image.numpy(), camera, scene, source()))

    def __call__(self, image: NDArray[np.uint8], camera: Camera, scene: Scene, random: Generator) -> Tensor:
        """Augment a resized image (H, W, 3). A depth image has no lighting or colour, so it is only shifted."""
        pixels = as_image_tensors(image, scene.image.device)
        is_depth = bool(camera.depth_range)
        if (self.objects or self.paint) and not is_depth:
            pixels = self._replace_background(pixels, scene, camera.mount != "moving", random)
        if self.shift:
            pixels = _shifted(pixels, settings.CAMERA_SHIFT[camera.mount or "fixed"], random)
        if self.light and not is_depth:
            pixels = _with_random_lighting(pixels, random)
        return pixels.clamp_(0, 255).round_().byte().permute(1, 2, 0)

    def _replace_background(self, image: Tensor, scene: Scene, is_fixed: bool, random: Generator) -> Tensor:
        """Like a green screen: only the pixels that match the camera's usual background are replaced."""
        background = relit(scene.image, image) if is_fixed else scene.image
        replacement = _repainted(background, random) if self.paint else background
        if self.objects:
            replacement = _with_objects(replacement, 1 if is_fixed else 2, random)
        # The residual is fine texture and faint shadows. A repainted surface may hide them, as a tablecloth would.
        residual = (image - background).mul_(random.random() if self.paint else 1)
        return torch.lerp(image, residual.add_(replacement), _similarity_mask(image, background, scene.tolerance))


class ImageAugmenter:
    """Augments training images. An augmentation is identified by an integer, which seeds all of its random draws."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self.seed = setup.seed
        self.cameras = setup.features.cameras
        self.shifts = setup.policy.crop_is_random
        self.dataset = setup.curriculum.split.dataset
        self.scenes = [Scene(*(part.to(device) for part in scene)) for scene in find_scenes(setup.curriculum.split)]

    def images(self, timesteps: list[int], augmentations: list[int]) -> list[Tensor]:
        """Each camera's resized and augmented images (B, H, W, 3)."""
        recorded = self.dataset.images_at(np.array(timesteps))
        return [
            torch.stack([self._augmented(*pair, camera, scene) for pair in zip(images, augmentations, strict=True)])
            for images, camera, scene in zip(recorded, self.cameras, self.scenes, strict=True)
        ]

    def _augmented(self, image: NDArray[np.uint8], augmentation: int, camera: Camera, scene: Scene) -> Tensor:
        kinds = Augmentation.for_training(
            generator(self.seed, f"kinds of {camera.key}", augmentation), camera, self.shifts
        )
        return kinds(image, camera, scene, generator(self.seed, camera.key, augmentation))


def _floats(values: ArrayLike, like: Tensor) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.float32)).to(like.device, non_blocking=True)


def _similarity_mask(first: Tensor, second: Tensor, tolerance: Tensor | float) -> Tensor:
    """1 within the tolerance, fading to 0 at twice that."""
    return (2 - difference(first, second) / tolerance).clamp_(0, 1)


def _smooth_noise(n_channels: int, cells: Sequence[int], like: Tensor, random: Generator) -> Tensor:
    coarse = _floats(random.uniform(-1, 1, (1, n_channels, *cells)), like)
    return F.interpolate(coarse, like.shape[1:], mode="bilinear", align_corners=True)[0]


def _repainted(scene: Tensor, random: Generator) -> Tensor:
    """Gives up to three surfaces, such as the table or a wall, another colour or pattern."""
    painted = scene
    for _ in range(random.integers(1, 4)):
        y, x = (int(side * random.beta(2, 2)) for side in scene.shape[1:])
        surface = _similarity_mask(scene, scene[:, y, x, None, None], random.uniform(20, 50))
        colour = random.uniform(0, 255, 3)
        colour += random.random() ** 2 * (colour.mean() - colour)  # Real surfaces are often greyish.
        paint = _floats(colour, scene)[:, None, None] * (1 + 0.25 * _smooth_noise(1, (3, 3), scene, random))
        if random.random() < 0.4:
            cells = np.geomspace(3, 64, 20, dtype=int)[random.integers(20, size=2)].tolist()
            paint += random.uniform(0, 60) * _smooth_noise(random.choice([1, 3]), cells, scene, random)
        painted = torch.lerp(painted, paint, surface)
    return painted


def _with_objects(scene: Tensor, scale: float, random: Generator) -> Tensor:
    """Adds up to eight polygons of random colours, each with a shaded side."""
    layer = Image.new("RGBA", (2 * scene.shape[2], 2 * scene.shape[1]))  # Halved later, which smooths the edges.
    pen = ImageDraw.Draw(layer)
    for _ in range(random.integers(1, 9)):
        n_corners = random.choice([3, 4, 4, 4, 5, 6, 6, 16, 16])
        tilt = random.choice([0.5, random.random()])
        angles = 2 * np.pi * (np.arange(n_corners) + tilt) / n_corners
        radii = scale * layer.width * 0.012 * 5 ** random.random() * random.uniform(0.7, 1.4, 2)
        corners = random.beta(1.5, 1.5, 2) * layer.size + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        colour = random.uniform(0, 255, 3)
        for offset, shade in ((random.normal(0, 0.3, 2) * radii, random.uniform(0.4, 0.9)), (0, 1)):
            pen.polygon((corners + offset).ravel().tolist(), fill=(*(shade * colour).astype(int).tolist(), 255))
    shapes = as_image_tensors(np.array(layer.reduce(2)), scene.device)
    return torch.lerp(scene, shapes[:3], shapes[3:] / 255)


def _shifted(image: Tensor, deviation: float, random: Generator) -> Tensor:
    aspect = image.shape[2] / image.shape[1]
    # The grid runs from -1 to 1 on both axes.
    right, down, angle, zoom = deviation * random.normal(size=4) * [2, 2 * aspect, 1, 0.5]
    matrix = _floats([[[1 + zoom, angle / aspect, right], [-angle * aspect, 1 + zoom, down]]], image)
    grid = F.affine_grid(matrix, [1, *image.shape], align_corners=False)
    return F.grid_sample(image[None], grid, padding_mode="border", align_corners=False)[0]


def _with_random_lighting(image: Tensor, random: Generator) -> Tensor:
    """Changes the exposure, tint, shading, saturation and contrast, and adds noise. Hues are preserved."""
    gains = _floats(np.exp(random.uniform(-0.45, 0.35) + random.uniform(-0.11, 0.11, 3)), image)
    shading = 1 + random.uniform(0, 0.25) * _smooth_noise(1, random.integers(2, 6, 2).tolist(), image, random)
    image = image * gains[:, None, None] * shading
    image = torch.lerp(image.mean(dim=0), image, random.uniform(0.8, 1.2))
    # NumPy sums in one order, whatever the number of threads.
    mean = _floats(image.numpy().mean(), image) if image.is_cpu else image.mean()
    image = torch.lerp(mean, image, random.uniform(0.85, 1.1))
    noise = _floats(random.standard_normal(image.shape[1:], np.float32), image)
    return image.add_(noise, alpha=random.uniform(0, 3))
