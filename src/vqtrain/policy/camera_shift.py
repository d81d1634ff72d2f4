"""Estimates a fixed camera's shift, by cross-correlating the edges of its image with those of the usual scene."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqtrain.config.features import Size

# The search runs at half the image's size, and covers this share of its longer side each way.
_REACH = 1 / 16
# Edges well above this many levels count equally, so that lighting and colour matter little.
_FAINT_EDGE = 8.0
# A line that differs from its surroundings by less than this is sensor noise.
_NOISE = 0.06
# Low enough that neighbouring shifts share the weight, which gives sub-pixel estimates.
_SHARPNESS = 12.0


def _edges(images: Tensor) -> Tensor:
    """Images (B, H, W, 3) to the strength of their vertical and horizontal edges, from 0 to 1: (B, 2, H / 2, W / 2)."""
    small = F.pad(F.avg_pool2d(images.permute(0, 3, 1, 2), 2), (1, 1, 1, 1), mode="replicate")
    across = small[..., 1:-1, 2:] - small[..., 1:-1, :-2]
    down = small[..., 2:, 1:-1] - small[..., :-2, 1:-1]
    steps = torch.stack([across, down], dim=1).abs().mean(dim=2)
    return steps / (steps + _FAINT_EDGE)


class ShiftFinder(nn.Module):
    """Until it is fitted, and in a scene without edges, it finds no shift."""

    scene: Tensor
    shifts: Tensor

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.reach = int(min(_REACH * max(size), min(size) / 4) / 2)
        self.register_buffer("scene", torch.zeros(1, 2, *(side // 2 - 2 * self.reach for side in size)))
        steps = 2.0 * torch.arange(-self.reach, self.reach + 1)
        self.register_buffer("shifts", torch.cartesian_prod(steps, steps).flip(-1), persistent=False)

    def fit(self, images: Tensor) -> None:
        """Keep the edges that most of `images` (B, H, W, 3) share, scaled so that a perfect match scores 1.

        If the stored scene still matches them, it is kept, because a trained policy's keypoints are relative to it.
        """
        edges = _edges(images.float()).median(dim=0, keepdim=True).values
        lines = F.hardshrink(edges - F.avg_pool2d(edges, 7, 1, 3, count_include_pad=False), _NOISE)[0]
        lines = lines[:, self.reach :, self.reach :][:, : self.scene.shape[2], : self.scene.shape[3]]
        # The second term weakens a scene of few lines, whose matches may be chance.
        fresh = (lines / (lines.double().square().sum() + 1e-3 * lines.numel()))[None]
        if F.conv2d(edges, self.scene).max() <= F.conv2d(edges, fresh).max() / 2:
            self.scene.copy_(fresh)

    def forward(self, images: Tensor) -> Tensor:
        """Float images (B, H, W, 3) to how many pixels (right, down) the scene has moved in each, as (B, 2)."""
        matches = F.conv2d(_edges(images), self.scene).flatten(1)
        return (_SHARPNESS * matches).softmax(dim=-1) @ self.shifts
