"""The default camera encoder: learned keypoints on the features of a frozen backbone."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vqtrain.config.features import DEFAULT_INPUT_SIZE, Camera
from vqtrain.config.policy import PolicyConfig
from vqtrain.errors import UsageError
from vqtrain.policy.backbones import make_backbone
from vqtrain.policy.camera_shift import ShiftFinder
from vqtrain.policy.encoder import NO_DRAWS, Draws, Encoder
from vqtrain.policy.frozen_backbone import FrozenBackbone
from vqtrain.policy.precision import in_float32
from vqtrain.policy.pretrained import load_resnet
from vqtrain.policy.tokens import one_hot_tasks
from vqtrain.policy.vision import IMAGENET_MEAN, IMAGENET_STD, KEYPOINT_GAIN, SHARPNESS, cell_positions

# These parameters start at zero. The factors set how fast each one grows relative to the others.
_TASK_FACTOR = 3.0
_REGION_FACTOR = 5.0
_OFFSET_FACTOR = 0.1
_IMAGES_FOR_STATISTICS = 20
# The weight of a cell's hue relative to its features, and the brightness below which a hue is mostly noise.
_HUE_FACTOR = 9.0
_DARK = 10.0
_SHIFT = slice(FrozenBackbone.n_channels, FrozenBackbone.n_channels + 2)


def hidden_width(config: PolicyConfig) -> int:
    return max(8, config.spatial_softmax_num_keypoints // 2)


def _hues_of(pixels: Tensor) -> Tensor:
    """Pixels (B, H, W, 3) to each cell's colour without its brightness (B, h, w, 3). Grey is about 0."""
    planes = pixels.permute(0, 3, 1, 2).contiguous()  # MPS pools a crop with channels last wrongly.
    colours = F.avg_pool2d(planes, FrozenBackbone.stride, ceil_mode=True).permute(0, 2, 3, 1)
    return colours / (colours.mean(dim=-1, keepdim=True) + _DARK) - 1


class FrozenEncoder(Encoder):
    is_frozen = True
    input_size = DEFAULT_INPUT_SIZE
    # An object moves a keypoint only a little, so the weights that find and read keypoints must grow large.
    rate_factor = reader_rate_factor = 3.0

    pixel_mean: Tensor
    pixel_std: Tensor
    feature_mean: Tensor
    feature_std: Tensor
    place_terms: Tensor
    places_per_pixel: Tensor

    def __init__(self, config: PolicyConfig, camera: Camera, n_tasks: int) -> None:
        super().__init__(config, camera, n_tasks)
        n_keypoints = config.spatial_softmax_num_keypoints
        n_hidden = hidden_width(config)
        self.width = 2 * n_keypoints
        self.trunk = FrozenBackbone()  # Saved weights use this name for the frozen backbone.
        self.aligner = ShiftFinder(camera.resized)
        self.register_buffer("feature_mean", torch.zeros(FrozenBackbone.n_channels))
        self.register_buffer("feature_std", torch.ones(()))
        self.reduce = nn.Linear(FrozenBackbone.n_channels, n_hidden)
        # In the frozen features, a small object and its shadow look alike. Their hues differ clearly.
        self.hues = nn.Linear(3, n_hidden, bias=False) if config.use_hues else None
        # The task scales the features, so that one keypoint can find whichever object is named.
        self.task_gains = nn.Parameter(torch.zeros(1 + n_tasks, n_hidden)) if n_tasks else None
        self.context = nn.Conv2d(n_hidden, n_hidden, 3, padding=1)
        self.keypoints = nn.Linear(n_hidden, n_keypoints, bias=False)
        # Each keypoint prefers a region, as a quadratic in (x, y), so that it ignores similar objects elsewhere.
        self.regions = nn.Parameter(torch.zeros(n_keypoints, 5))
        # A cell of the map is eight pixels wide. Its features tell where an object is within the cell.
        self.offsets = nn.Parameter(torch.zeros(n_keypoints, 2, n_hidden))
        map_size = FrozenBackbone.map_size(camera.cropped)
        places = cell_positions(*map_size)
        derived = {
            "pixel_mean": 255 * torch.tensor(IMAGENET_MEAN),
            "pixel_std": 255 * torch.tensor(IMAGENET_STD),
            "place_terms": torch.cat([places, places**2, places.prod(dim=1, keepdim=True)], dim=1),
            "places_per_pixel": 2 / (FrozenBackbone.stride * (torch.tensor(map_size[::-1]) - 1).clamp(min=1)),
        }
        for name, value in derived.items():
            self.register_buffer(name, value, persistent=False)

    def load_pretrained(self) -> None:
        if not self.config.pretrained_backbone_weights:
            raise UsageError(
                "The frozen backbone needs pretrained weights. To train without them, remove --policy.vision_backbone."
            )
        with torch.device("meta"):
            resnet = make_backbone(replace(self.config, vision_backbone="resnet18", use_group_norm=False))
        load_resnet(resnet.to_empty(device="cpu"), self.config)
        self.trunk.copy_from(resnet)

    def fit(self, images: Tensor) -> None:
        """Fit the usual scene to resized images (B, H, W, 3). The feature statistics are fitted only the first time."""
        if self.camera.mount == "fixed":
            self.aligner.fit(images)
        if self.feature_mean.any():
            return
        sampled = images[:: len(images) // _IMAGES_FOR_STATISTICS + 1, None]
        features = self(sampled)[..., : FrozenBackbone.n_channels].flatten(0, -2).double()
        self.feature_mean.copy_(features.mean(dim=0))
        self.feature_std.copy_(features.var(dim=0).mean().sqrt().clamp(min=0.1))

    def forward(self, images: Tensor, draws: Draws = NO_DRAWS) -> Tensor:
        """Resized images (B, F, H, W, 3) to maps (B, F, h, w, D): features, the camera's shift, and any hues."""
        pixels = images.flatten(0, 1).float()
        standardized = (pixels[:, *self.camera.centre_crop] - self.pixel_mean) / self.pixel_std
        maps = self.trunk(standardized.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        with in_float32(pixels):
            shifts = self.aligner(pixels.detach()) if self.camera.mount == "fixed" else pixels.new_zeros(len(pixels), 2)
            parts = [maps.float(), shifts[:, None, None].expand(*maps.shape[:3], -1)]
            if self.hues is not None:
                parts.append(_hues_of(pixels[:, *self.camera.centre_crop]))
        return rearrange(torch.cat(parts, dim=-1), "(b f) h w d -> b f h w d", f=images.shape[1])

    def features(self, encoded: Tensor, task: Tensor | None, draws: Draws = NO_DRAWS) -> Tensor:
        points = self.describe(encoded, task)[0]
        return points if draws.keypoint_noise is None else points + draws.keypoint_noise

    def describe(self, encoded: Tensor, task: Tensor | None) -> list[Tensor]:
        """Maps (B, F, h, w, D) to keypoints (B, F, D) with the camera shift subtracted, and each one's strength."""
        hidden = self._hidden_maps(encoded, task)
        with in_float32(hidden):
            cells = rearrange(hidden, "b d h w -> b 1 (h w) d").float()
            cells = torch.cat([cells, self.place_terms.expand(len(cells), 1, -1, -1)], dim=-1)
            # Each keypoint is a query. It attends to the cells, and finds their mean features and position.
            queries = torch.cat([SHARPNESS * self.keypoints.weight, _REGION_FACTOR * self.regions], dim=-1)
            attended = F.scaled_dot_product_attention(queries.expand(len(cells), 1, -1, -1), cells, cells, scale=1)
            found, places, _ = attended[:, 0].split([hidden.shape[1], 2, 3], dim=-1)
            offsets = _OFFSET_FACTOR * (found[:, :, None] * self.offsets).sum(dim=-1)
            shifts = encoded[:, :, 0, 0, _SHIFT].float().reshape(-1, 1, 2)
            points = places + offsets - shifts * self.places_per_pixel
            strengths = SHARPNESS * (found.detach() * self.keypoints.weight.detach()).sum(dim=-1)
        return [part.reshape(*encoded.shape[:2], -1) for part in (KEYPOINT_GAIN * points, strengths)]

    @property
    def n_keypoints(self) -> int:
        return self.width // 2

    def keypoints_in_image(self, encoded: Tensor, features: Tensor) -> Tensor:
        points = features[:, -1].reshape(len(features), -1, 2) / KEYPOINT_GAIN
        in_crop = (points + 1) / self.places_per_pixel + encoded[:, -1, 0, :1, _SHIFT]
        rows, columns = self.camera.centre_crop
        height, width = self.camera.resized
        return torch.stack([(in_crop[..., 0] + columns.start) / width, (in_crop[..., 1] + rows.start) / height], dim=-1)

    def _hidden_maps(self, encoded: Tensor, task: Tensor | None) -> Tensor:
        """Maps (B, F, h, w, D) to the few channels (B * F, D, h, w) in which the keypoints are found."""
        # Standardizing the weights is the same as standardizing the features, and far less work.
        weight = self.reduce.weight / self.feature_std
        bias = self.reduce.bias - weight @ self.feature_mean
        # One convolution reads all channels, with zero weights for the camera shift. Slicing would cost a copy.
        columns = [weight, weight.new_zeros(len(weight), 2)]
        if self.hues is not None:
            columns.append(_HUE_FACTOR * self.hues.weight)
        maps = encoded.flatten(0, 1).permute(0, 3, 1, 2).float()
        hidden = F.conv2d(maps, torch.cat(columns, dim=1)[..., None, None], bias)
        if self.task_gains is not None:
            named = torch.zeros(len(encoded), dtype=torch.long, device=encoded.device) if task is None else task
            gains = 1 + _TASK_FACTOR * one_hot_tasks(named, self.task_gains) @ self.task_gains
            hidden = hidden * gains[:, None].expand(-1, encoded.shape[1], -1).flatten(0, 1)[..., None, None]
        return F.relu_(self.context(F.relu_(hidden)))
