"""Convolutional networks from pixels to a feature map. The ResNets' weights are named as torchvision's are."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from vqtrain.config.policy import PolicyConfig

Norm = Callable[[int], nn.Module]


class BatchNorm(nn.BatchNorm2d):
    """On MPS, its gradients are wrong for channels-last tensors (pytorch/pytorch#175189)."""

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_mps and x.requires_grad):
            return super().forward(x)
        normed = super().forward(x.contiguous())
        normed.register_hook(Tensor.contiguous)
        return normed


def _conv(n_in: int, n_out: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(n_in, n_out, size, stride, padding=size // 2, bias=False)


def _shortcut(n_in: int, n_out: int, stride: int, norm: Norm) -> nn.Module:
    if stride == 1 and n_in == n_out:
        return nn.Identity()
    return nn.Sequential(_conv(n_in, n_out, 1, stride), norm(n_out))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, n_in: int, width: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv1 = _conv(n_in, width, 3, stride)
        self.bn1 = norm(width)
        self.conv2 = _conv(width, width, 3)
        self.bn2 = norm(width)
        self.downsample = _shortcut(n_in, width, stride, norm)

    def forward(self, x: Tensor) -> Tensor:
        branch = F.relu_(self.bn1(self.conv1(x)))
        return F.relu_(self.bn2(self.conv2(branch)).add_(self.downsample(x)))


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, n_in: int, width: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv1 = _conv(n_in, width, 1)
        self.bn1 = norm(width)
        self.conv2 = _conv(width, width, 3, stride)
        self.bn2 = norm(width)
        self.conv3 = _conv(width, width * self.expansion, 1)
        self.bn3 = norm(width * self.expansion)
        self.downsample = _shortcut(n_in, width * self.expansion, stride, norm)

    def forward(self, x: Tensor) -> Tensor:
        branch = F.relu_(self.bn1(self.conv1(x)))
        branch = F.relu_(self.bn2(self.conv2(branch)))
        return F.relu_(self.bn3(self.conv3(branch)).add_(self.downsample(x)))


class ResNet(nn.Module):
    """A ResNet without its last pooling and classifier."""

    stride = 32

    def __init__(self, block: type[BasicBlock | Bottleneck], depths: tuple[int, ...], norm: Norm) -> None:
        super().__init__()
        self.conv1 = _conv(3, 64, 7, stride=2)
        self.bn1 = norm(64)
        self.n_channels = 64
        stages = []
        for stage, depth in enumerate(depths):
            width = 64 * 2**stage
            blocks = []
            for index in range(depth):
                blocks.append(block(self.n_channels, width, 2 if stage and not index else 1, norm))
                self.n_channels = width * block.expansion
            stages.append(nn.Sequential(*blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x))
        if x.is_mps:  # Pooling's backward pass aborts there with channels last (pytorch/pytorch#175190).
            x = x.contiguous()
        # The ReLU commutes with the pooling, and has a quarter of the work after it.
        x = F.relu(F.max_pool2d(x, 3, stride=2, padding=1))
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)
        return x


class PlainBackbone(nn.Sequential):
    """A few convolutions that give a large feature map. A ResNet's map is only 1/32 of the image's size."""

    def __init__(self, layers: list[tuple[int, int, int]], norm: Norm) -> None:
        super().__init__()
        self.n_channels = 3
        self.stride = 1
        for n_out, size, stride in layers:
            self.extend([_conv(self.n_channels, n_out, size, stride), norm(n_out), nn.ReLU(inplace=True)])
            self.n_channels = n_out
            self.stride = self.stride * stride


# Each layer's channels, kernel size and stride.
_PLAIN = {"foreground": [(32, 5, 4), (32, 3, 2), (32, 3, 1)], "small": [(16, 3, 2), (32, 3, 2), (32, 3, 2), (32, 3, 1)]}
_RESNETS: dict[str, tuple[type[BasicBlock | Bottleneck], tuple[int, ...]]] = {
    "resnet18": (BasicBlock, (2, 2, 2, 2)),
    "resnet34": (BasicBlock, (3, 4, 6, 3)),
    "resnet50": (Bottleneck, (3, 4, 6, 3)),
}


def make_backbone(config: PolicyConfig) -> ResNet | PlainBackbone:
    def norm(channels: int) -> nn.Module:
        return nn.GroupNorm(channels // 16, channels) if config.use_group_norm else BatchNorm(channels)

    if config.has_resnet:
        return ResNet(*_RESNETS[config.vision_backbone], norm)
    return PlainBackbone(_PLAIN[config.vision_backbone], norm)
