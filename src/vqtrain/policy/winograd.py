"""A 3x3 convolution of a small map with under a third of the multiplications (Lavin and Gray, arXiv 1509.09308).

The CPU's own kernels convolve directly, and a ResNet's last stages are a third of its training step there.
"""

import functools

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

# A tile of three outputs takes five products: polynomials are multiplied at these points, and at infinity.
_POINTS = (0.0, 1.0, -1.0, 2.0)
_TILE, _PRODUCTS = 3, 5
# Beyond these, the transforms cost more than the products save.
_FEWEST_FRAMES, _FEWEST_CHANNELS, _MOST_PLACES = 64, 256, 36


def _evaluation(n_coefficients: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, n_coefficients, increasing=True), np.eye(n_coefficients)[-1]])


def _along(length: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrices from one axis, zero-padded, to its tiles' factors, and from their products back."""
    n_tiles = -(-length // _TILE)
    inward = np.zeros((_PRODUCTS, n_tiles, n_tiles * _TILE + 2))
    outward = np.zeros((_PRODUCTS, n_tiles, n_tiles * _TILE))
    for tile in range(n_tiles):
        inward[:, tile, tile * _TILE :][:, :_PRODUCTS] = np.linalg.inv(_evaluation(_PRODUCTS)).T
        outward[:, tile, tile * _TILE :][:, :_TILE] = _evaluation(_TILE)
    return inward[..., 1 : length + 1], outward[..., :length]


@functools.cache
def _transforms(height: int, width: int) -> list[Tensor]:
    """For the filters, the inputs and the outputs. Each has a row for each product, and a column for each place."""
    maps = [
        rearrange(np.multiply.outer(down, across), "p s h q t w -> (p q s t) (h w)")
        for down, across in zip(_along(height), _along(width), strict=True)
    ]
    return [torch.tensor(matrix, dtype=torch.float32) for matrix in (np.kron(_evaluation(3), _evaluation(3)), *maps)]


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """As `F.conv2d(x, weight, padding=1)`."""
    n_frames, n_in, height, width = x.shape
    to_filters, to_inputs, to_outputs = _transforms(height, width)
    filters = (to_filters @ rearrange(weight, "o i h w -> (h w) (o i)")).view(_PRODUCTS**2, -1, n_in)
    inputs = (to_inputs @ rearrange(x, "b i h w -> (h w) (b i)")).view(_PRODUCTS**2, -1, n_in)
    outputs = to_outputs.T @ (inputs @ filters.mT).view(len(to_outputs), -1)
    y = rearrange(outputs, "(h w) (b o) -> b o h w", h=height, b=n_frames)
    return y.contiguous(memory_format=torch.channels_last)


class Conv3x3(nn.Conv2d):
    """Keeps the map's size. In float32 training on a CPU, it takes the short way where that pays."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__(n_in, n_out, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        n_frames, n_in, height, width = x.shape
        is_plain = x.is_cpu and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()
        pays = n_frames >= _FEWEST_FRAMES and n_in >= _FEWEST_CHANNELS and height * width <= _MOST_PLACES
        return convolve(x, self.weight) if self.training and is_plain and pays else super().forward(x)
