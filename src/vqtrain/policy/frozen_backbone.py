"""The first half of an ImageNet ResNet-18, which is never trained."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqtrain.config.features import Size

HUB_ID = "timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf"


def _conv(n_in: int, n_out: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(n_in, n_out, size, stride, padding=size // 2)


class _Block(nn.Module):
    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        stride = n_out // n_in
        self.conv1 = _conv(n_in, n_out, 3, stride)
        self.conv2 = _conv(n_out, n_out, 3)
        self.downsample = _conv(n_in, n_out, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu_(self.conv2(F.relu_(self.conv1(x))).add_(self.downsample(x)))


class FrozenBackbone(nn.Module):
    """Each BatchNorm is folded into its convolution, so an image's features depend on no other image."""

    n_channels = 128
    stride = 8

    @staticmethod
    def map_size(size: Size) -> Size:
        return -(-size[0] // FrozenBackbone.stride), -(-size[1] // FrozenBackbone.stride)

    def __init__(self) -> None:
        super().__init__()
        self.stem = _conv(3, 64, 7, stride=2)
        self.blocks = nn.Sequential(_Block(64, 64), _Block(64, 64), _Block(64, 128), _Block(128, 128))
        self.requires_grad_(False)

    @torch.no_grad()
    def copy_from(self, resnet: nn.Module) -> None:
        """Both networks list their convolutions in the same order."""
        targets = [module for module in self.modules() if isinstance(module, nn.Conv2d)]
        sources = [module for module in resnet.modules() if isinstance(module, nn.Conv2d)]
        norms = [module for module in resnet.modules() if isinstance(module, nn.BatchNorm2d)]
        for target, source, norm in zip(targets, sources, norms, strict=False):
            folded = nn.utils.fuse_conv_bn_eval(source.eval(), norm.eval())
            target.load_state_dict(folded.state_dict())

    def forward(self, pixels: Tensor) -> Tensor:
        """Standardized pixels (B, 3, H, W) to features (B, 128, H / 8, W / 8)."""
        maps: Tensor = self.blocks(F.relu_(F.max_pool2d(self.stem(pixels), 3, stride=2, padding=1)))
        return maps
