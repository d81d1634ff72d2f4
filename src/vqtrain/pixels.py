"""Resizing of camera images. FFmpeg uses the same filter when it resizes video frames for the cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vqtrain.config.features import Size


def resize(images: Tensor, size: Size) -> Tensor:
    """Resize uint8 images (B, H, W, 3)."""
    if tuple(images.shape[1:3]) == tuple(size):
        return images
    # In uint8, which is seven times as fast as float, but works only on the CPU.
    planes = images.cpu().contiguous().permute(0, 3, 1, 2)
    return F.interpolate(planes, size=size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)


def resampled(images: Tensor, size: Size) -> Tensor:
    """Like `resize` to within one level, but computed in float32, which ONNX needs."""
    planes = images.permute(0, 3, 1, 2).contiguous().float()
    planes = F.interpolate(planes, size=size, mode="bilinear", antialias=True)
    return planes.round().to(torch.uint8).permute(0, 2, 3, 1)
