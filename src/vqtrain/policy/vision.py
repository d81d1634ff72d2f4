"""The camera encoders that are trained end to end: a backbone, then spatial softmax keypoints."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vqtrain.config.features import Camera, InputSize
from vqtrain.config.policy import PolicyConfig
from vqtrain.policy.backbones import make_backbone
from vqtrain.policy.encoder import NO_DRAWS, Draws, Encoder
from vqtrain.policy.precision import in_float32
from vqtrain.policy.pretrained import load_resnet

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# For all but the trained ResNets. The maps become peaked sooner, and keypoints vary about as much as the scaled state.
SHARPNESS = 2.0
KEYPOINT_GAIN = 3.0


def cell_positions(height: int, width: int) -> Tensor:
    """The (x, y) of each cell of a feature map, from -1 to 1, as (H * W, 2)."""
    return torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width)).flip(-1)


def spatial_softmax(maps: Tensor, places: Tensor) -> Tensor:
    """Maps (B, keypoints, H, W) to the expected (x, y) of each, as (B, 2 * keypoints)."""
    with in_float32(maps):
        return (maps.float().flatten(2).softmax(dim=-1) @ places).flatten(1)


class TrainedEncoder(Encoder):
    pixel_mean: Tensor
    pixel_std: Tensor
    background: Tensor | None
    places: Tensor
    centred_corner: Tensor
    shift_per_pixel: Tensor

    def __init__(self, config: PolicyConfig, camera: Camera, n_tasks: int) -> None:
        super().__init__(config, camera, n_tasks)
        self.is_fixed = camera.mount == "fixed"
        self.width = 2 * config.spatial_softmax_num_keypoints
        standardized = config.normalization_mapping.VISUAL == "MEAN_STD"
        self.register_buffer("pixel_mean", torch.tensor(IMAGENET_MEAN) if standardized else torch.zeros(3))
        self.register_buffer("pixel_std", torch.tensor(IMAGENET_STD) if standardized else torch.ones(3))
        self.backbone = make_backbone(config)
        self.keypoints = nn.Conv2d(self.backbone.n_channels, config.spatial_softmax_num_keypoints, kernel_size=1)
        # LeRobot's ResNet encoder ends with a linear layer. The plain backbones return their keypoints directly.
        self.output = nn.Linear(self.width, self.width) if config.has_resnet else None
        # With the background subtracted, a small object stands out from the first training step.
        grey = torch.full((*camera.resized, 3), 127, dtype=torch.uint8)
        self.register_buffer("background", grey if config.vision_backbone == "foreground" else None)
        map_size = torch.tensor([-(-side // self.backbone.stride) for side in camera.cropped])
        # Converts a crop's offset (down, across) to the shift of a keypoint's (x, y).
        shift = (2 / (self.backbone.stride * (map_size - 1).clamp(min=1))).diag().flip(-1)
        derived = {
            "places": cell_positions(*map_size.tolist()),
            "centred_corner": torch.tensor([float(axis.start) for axis in camera.centre_crop]),
            "shift_per_pixel": shift.repeat(1, self.width // 2),
        }
        for name, value in derived.items():
            self.register_buffer(name, value, persistent=False)

    def fit(self, images: Tensor) -> None:
        """Estimate the background from resized images (B, H, W, 3)."""
        if self.background is not None and self.is_fixed:
            self.background.copy_(images.median(dim=0).values)

    def load_pretrained(self) -> None:
        if self.pretrained_parameters():
            load_resnet(self.backbone, self.config)

    def pretrained_parameters(self) -> list[nn.Parameter]:
        is_pretrained = self.config.takes_pretrained_weights and self.config.pretrained_backbone_weights
        return list(self.backbone.parameters()) if is_pretrained else []

    def forward(self, images: Tensor, draws: Draws = NO_DRAWS) -> Tensor:
        pixels = self.augmented(images, draws)
        corners = draws.corners
        keypoint_noise = draws.keypoint_noise
        # Whole rows at once: broadcasting over an axis of three is several times slower on the CPU.
        std = (255 * self.pixel_std).repeat(pixels.shape[3])
        if self.background is None:
            mean = (255 * self.pixel_mean).repeat(pixels.shape[3])
        else:
            mean = self.cropped(self.background.expand(len(images), 1, -1, -1, -1), corners).flatten(3)
        rows = pixels.flatten(3).sub_(mean).div_(std)
        # This view is channels-last in memory, the layout in which convolutions are fastest.
        maps = self.keypoints(self.backbone(rearrange(rows, "b f h (w rgb) -> (b f) rgb h w", rgb=3)))
        points = spatial_softmax(SHARPNESS * maps.float() if self.output is None else maps, self.places)
        points = points.reshape(-1, images.shape[1], self.width)
        if self.is_fixed and corners is not None:
            with in_float32(points):
                points = points + ((corners - self.centred_corner) @ self.shift_per_pixel)[:, None]
        if keypoint_noise is not None:
            points = points.add(keypoint_noise, alpha=1 / KEYPOINT_GAIN)
        return KEYPOINT_GAIN * points if self.output is None else F.relu(self.output(points))


class ForegroundEncoder(TrainedEncoder):
    """Format 2's default, which stored runs and policies still name."""

    input_size = InputSize(largest=192)
