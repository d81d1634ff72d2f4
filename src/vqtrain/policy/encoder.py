"""The base class of camera encoders, both built-in and from other packages."""

from typing import ClassVar, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from vqtrain.config.features import Camera, InputSize
from vqtrain.config.policy import PolicyConfig


class Draws(NamedTuple):
    """One camera's augmentation in training. A draw that is None is not applied."""

    corners: Tensor | None = None  # (B, 2): each crop's top and left
    colours: Tensor | None = None  # (B, 6), uniform
    keypoint_noise: Tensor | None = None  # (B, F, D)


NO_DRAWS = Draws()


class Encoder(nn.Module):
    """From one camera's images to `width` numbers each. A subclass sets `width` and defines `encode`."""

    width: int
    # If `encode` never learns, training caches its results for augmented images, and only `look` learns.
    is_frozen: ClassVar[bool] = False
    input_size: ClassVar[InputSize] = InputSize()
    # With --policy.token_layout=per_input, the features are cut into this many equal tokens.
    n_tokens: ClassVar[int] = 1
    # Multipliers of --policy.optimizer_lr: for the encoder's weights, and for the layers that read its features.
    rate_factor: ClassVar[float] = 1.0
    reader_rate_factor: ClassVar[float] = 1.0

    def __init__(self, config: PolicyConfig, camera: Camera, n_tasks: int) -> None:
        super().__init__()
        self.config = config
        self.camera = camera

    def encode(self, pixels: Tensor) -> Tensor:
        """Cropped pixels (B, 3, H, W), from 0 to 1, to features (B, width), or to whatever `look` takes."""
        raise NotImplementedError(f"{type(self).__name__} must define encode")

    def look(self, encoded: Tensor, task: Tensor | None) -> Tensor:
        """Maps `encode`'s results (B, F, ...) to features (B, F, width). Tasks (B,) count from 1, and 0 is no task."""
        return encoded

    def load_pretrained(self) -> None:
        """Called when a new run begins. A saved policy has all its weights, and loading one does not call it."""

    def pretrained_parameters(self) -> list[nn.Parameter]:
        """These are trained at the lower rate --policy.optimizer_lr_backbone."""
        return []

    def fit(self, images: Tensor) -> None:
        """Called when a new run or a fine-tune begins, with a sample of the resized uint8 images (B, H, W, 3)."""

    def forward(self, images: Tensor, draws: Draws = NO_DRAWS) -> Tensor:
        """Encodes resized uint8 images (B, F, H, W, 3). This part does not depend on the task."""
        pixels = rearrange(self.augmented(images, draws) / 255, "b f h w rgb -> (b f) rgb h w")
        return torch.unflatten(self.encode(pixels), 0, images.shape[:2])

    def features(self, encoded: Tensor, task: Tensor | None, draws: Draws = NO_DRAWS) -> Tensor:
        """What the transformer reads."""
        return self.look(encoded, task)

    def describe(self, encoded: Tensor, task: Tensor | None) -> list[Tensor]:
        """The features, followed by any other descriptors (B, F, D) that the status table uses to match the image."""
        return [self.look(encoded, task)]

    @property
    def n_keypoints(self) -> int:
        return 0

    def keypoints_in_image(self, encoded: Tensor, features: Tensor) -> Tensor:
        """For display: the newest image's keypoints (B, n_keypoints, 2), with x and y as shares of its size."""
        return features.new_zeros(len(features), 0, 2)

    def cropped(self, images: Tensor, corners: Tensor | None) -> Tensor:
        """As floats. Without `corners`, the crop is centred."""
        if corners is None:
            return images[:, :, *self.camera.centre_crop].float()
        return crop_each(images, corners, *self.camera.cropped).float()

    def augmented(self, images: Tensor, draws: Draws) -> Tensor:
        pixels = self.cropped(images, draws.corners)
        return pixels if draws.colours is None or self.camera.depth_range else jitter_colours(pixels, draws.colours)


def crop_each(images: Tensor, corners: Tensor, height: int, width: int) -> Tensor:
    """Cut (B, F, H, W, 3) at each sample's own (top, left) in `corners` (B, 2)."""
    rows = torch.arange(0, images.numel(), images.shape[3] * 3, device=images.device).view(images.shape[:3])
    offsets = 3 * corners[:, 1].add(corners[:, 0], alpha=images.shape[3])
    starts = (rows[..., :height] + offsets[:, None, None]).flatten()
    # A view of the row that would start at each byte. On the CPU, index_select copies those 14 times as fast.
    runs = images.flatten().unfold(0, width * 3, 1)
    return (runs.index_select(0, starts) if images.is_cpu else runs[starts]).view(*images.shape[:2], height, width, 3)


def jitter_colours(pixels: Tensor, draws: Tensor) -> Tensor:
    """Vary the brightness, contrast, saturation and tint of pixels (B, F, H, W, 3) by uniform draws (B, 6)."""
    brightness, contrast, saturation, tint = (2 * draws - 1)[:, None, None, None].split([1, 1, 1, 3], dim=-1)
    pixels = pixels * ((1 + 0.2 * brightness) * (1 + 0.05 * tint))
    pixels = torch.lerp(pixels.mean(dim=(2, 3, 4), keepdim=True), pixels, 1 + 0.2 * contrast)
    pixels = torch.lerp(pixels.mean(dim=-1, keepdim=True), pixels, 1 + 0.5 * saturation)
    return pixels.clamp(0, 255)
