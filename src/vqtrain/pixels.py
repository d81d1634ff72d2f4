"""The one way in which a camera frame is resized, for the cache and on the robot alike."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vqtrain.config.features import Size

# Grey, RGB and RGBA.
CHANNEL_COUNTS = (1, 3, 4)


def resize(frames: Tensor, size: Size) -> Tensor:
    """Resize uint8 frames (B, H, W, 3). In float32, because ONNX Runtime can then match the result."""
    if tuple(frames.shape[1:3]) == tuple(size):
        return frames
    planes = frames.permute(0, 3, 1, 2).contiguous().float()
    planes = F.interpolate(planes, size=size, mode="bilinear", antialias=True)
    return planes.round().to(torch.uint8).permute(0, 2, 3, 1)


def as_rgb(frames: Tensor) -> Tensor:
    """Frames (..., channels) in grey or colour, with or without alpha, as (..., 3)."""
    return frames[..., :3] if frames.shape[-1] >= 3 else frames[..., :1].expand(*frames.shape[:-1], 3)


def as_bytes(frames: Tensor) -> Tensor:
    """Integer pixels from 0 to 255, or float pixels from 0 to 1, as uint8."""
    if frames.dtype == torch.uint8:
        return frames
    floating = frames.is_floating_point()
    levels = (frames.float() * 255).round() if floating else frames.float()
    if not ((levels >= 0) & (levels <= 255)).all():
        low, high = frames.float().aminmax()
        rule = "floats must lie in 0..1" if floating else "integers must lie in 0..255"
        raise ValueError(f"its pixels run from {low:g} to {high:g}, but {rule}")
    return levels.to(torch.uint8)
