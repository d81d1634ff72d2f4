"""From one camera's frames to a feature vector each."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vqtrain.config.features import Camera
from vqtrain.config.policy import PolicyConfig
from vqtrain.policy.backbones import make_backbone
from vqtrain.policy.precision import in_float32

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# For all but the trained ResNets: maps peak sooner, and keypoints vary about as much as the scaled state beside them.
SHARPNESS, KEYPOINT_GAIN = 2.0, 3.0


def places_on_a_map(height: int, width: int) -> Tensor:
    """The (x, y) of each place, from -1 to 1, as (H * W, 2)."""
    return torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width)).flip(-1)


def spatial_softmax(maps: Tensor, places: Tensor) -> Tensor:
    """Maps (B, keypoints, H, W) to the expected (x, y) of each, as (B, 2 * keypoints)."""
    with in_float32(maps):
        return (maps.float().flatten(2).softmax(dim=-1) @ places).flatten(1)


def crop_each(frames: Tensor, corners: Tensor, height: int, width: int) -> Tensor:
    """Cut (B, F, H, W, 3) at each sample's own (top, left) in `corners` (B, 2)."""
    rows = torch.arange(0, frames.numel(), frames.shape[3] * 3, device=frames.device).view(frames.shape[:3])
    offsets = 3 * corners[:, 1].add(corners[:, 0], alpha=frames.shape[3])
    starts = (rows[..., :height] + offsets[:, None, None]).flatten()
    # A view of the row that would start at each byte. On the CPU, index_select copies those 14 times as fast.
    runs = frames.flatten().unfold(0, width * 3, 1)
    return (runs.index_select(0, starts) if frames.is_cpu else runs[starts]).view(*frames.shape[:2], height, width, 3)


def jitter_colours(pixels: Tensor, draws: Tensor) -> Tensor:
    """Vary the brightness, contrast, saturation and tint of pixels (B, F, H, W, 3) by uniform draws (B, 6)."""
    brightness, contrast, saturation, tint = (2 * draws - 1)[:, None, None, None].split([1, 1, 1, 3], dim=-1)
    pixels = pixels * ((1 + 0.2 * brightness) * (1 + 0.05 * tint))
    pixels = torch.lerp(pixels.mean(dim=(2, 3, 4), keepdim=True), pixels, 1 + 0.2 * contrast)
    pixels = torch.lerp(pixels.mean(dim=-1, keepdim=True), pixels, 1 + 0.5 * saturation)
    return pixels.clamp(0, 255)


class CameraEncoder(nn.Module):
    pixel_mean: Tensor
    pixel_std: Tensor
    background: Tensor | None
    places: Tensor
    centred_corner: Tensor
    shift_per_pixel: Tensor

    def __init__(self, config: PolicyConfig, camera: Camera) -> None:
        super().__init__()
        self.camera, self.is_fixed = camera, camera.mount == "fixed"
        self.width = 2 * config.spatial_softmax_num_keypoints
        standardized = config.normalization_mapping.VISUAL == "MEAN_STD"
        self.register_buffer("pixel_mean", torch.tensor(IMAGENET_MEAN) if standardized else torch.zeros(3))
        self.register_buffer("pixel_std", torch.tensor(IMAGENET_STD) if standardized else torch.ones(3))
        self.backbone = make_backbone(config)
        self.keypoints = nn.Conv2d(self.backbone.n_channels, config.spatial_softmax_num_keypoints, kernel_size=1)
        # LeRobot's encoder ends with a layer of its own; the plain ones give their keypoints as they are.
        self.output = nn.Linear(self.width, self.width) if config.has_resnet else None
        # With the scenery taken away, a small object stands out from the first step of training.
        grey = torch.full((*camera.resized, 3), 127, dtype=torch.uint8)
        self.register_buffer("background", grey if config.vision_backbone == "foreground" else None)
        map_size = torch.tensor([-(-side // self.backbone.stride) for side in camera.cropped])
        # From a crop's move (down, across) to that of a keypoint's (x, y).
        shift = (2 / (self.backbone.stride * (map_size - 1).clamp(min=1))).diag().flip(-1)
        derived = {
            "places": places_on_a_map(*map_size.tolist()),
            "centred_corner": torch.tensor([float(axis.start) for axis in camera.centre_crop]),
            "shift_per_pixel": shift.repeat(1, self.width // 2),
        }
        for name, value in derived.items():
            self.register_buffer(name, value, persistent=False)

    def fit(self, frames: Tensor) -> None:
        """Take the scenery from resized frames (B, H, W, 3)."""
        if self.background is not None and self.is_fixed:
            self.background.copy_(frames.median(dim=0).values)

    def _crop(self, frames: Tensor, corners: Tensor | None) -> Tensor:
        if corners is None:
            return frames[:, :, *self.camera.centre_crop].float()
        return crop_each(frames, corners, *self.camera.cropped).float()

    def forward(
        self,
        frames: Tensor,
        corners: Tensor | None = None,
        colour_draws: Tensor | None = None,
        keypoint_noise: Tensor | None = None,
    ) -> Tensor:
        """Resized uint8 frames (B, F, H, W, 3) to (B, F, D). Without `corners`, the crop is centred."""
        pixels = self._crop(frames, corners)
        if colour_draws is not None and not self.camera.depth_range:
            pixels = jitter_colours(pixels, colour_draws)
        # Whole rows at once: broadcasting over an axis of three is several times slower on the CPU.
        std = (255 * self.pixel_std).repeat(pixels.shape[3])
        if self.background is None:
            mean = (255 * self.pixel_mean).repeat(pixels.shape[3])
        else:
            mean = self._crop(self.background.expand(len(frames), 1, -1, -1, -1), corners).flatten(3)
        rows = pixels.flatten(3).sub_(mean).div_(std)
        # This view is channels-last in memory, the layout in which convolutions are fastest.
        maps = self.keypoints(self.backbone(rearrange(rows, "b f h (w rgb) -> (b f) rgb h w", rgb=3)))
        points = spatial_softmax(SHARPNESS * maps.float() if self.output is None else maps, self.places)
        points = points.reshape(-1, frames.shape[1], self.width)
        if self.is_fixed and corners is not None:
            with in_float32(points):
                points = points + ((corners - self.centred_corner) @ self.shift_per_pixel)[:, None]
        if keypoint_noise is not None:
            points = points.add(keypoint_noise, alpha=1 / KEYPOINT_GAIN)
        return KEYPOINT_GAIN * points if self.output is None else F.relu(self.output(points))
