"""The one way in which a camera frame is resized, for the cache and on the robot alike."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vqtrain.config.features import Size


def resize(frames: Tensor, size: Size) -> Tensor:
    """Resize uint8 frames (B, H, W, 3)."""
    return frames if tuple(frames.shape[1:3]) == tuple(size) else resampled(frames, size)


def resampled(frames: Tensor, size: Size) -> Tensor:
    """In float32, because ONNX Runtime can then match the result."""
    planes = frames.permute(0, 3, 1, 2).contiguous().float()
    planes = F.interpolate(planes, size=size, mode="bilinear", antialias=True)
    return planes.round().to(torch.uint8).permute(0, 2, 3, 1)
