"""Encoded images on the training device, by timestep, augmentation and camera."""

from typing import NamedTuple

import torch
from torch import Tensor


class Key(NamedTuple):
    timestep: int
    augmentation: int  # the seed of its random draws: see `ImageAugmenter`


class FeatureCache:
    """Quantizes features to int8, with one scale for each image and channel: 127 is the largest magnitude."""

    def __init__(self, capacity: int, examples: list[Tensor]) -> None:
        """`examples` has one encoded image of each camera."""
        self._levels = [example.new_empty(capacity, *example.shape, dtype=torch.int8) for example in examples]
        self._scales = [
            example.new_empty(capacity, *[1] * (example.ndim - 1), example.shape[-1]) for example in examples
        ]
        self._slots: dict[Key, int] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._slots

    def clear(self) -> None:
        self._slots.clear()

    def _indices(self, slots: list[int]) -> Tensor:
        return torch.tensor(slots).to(self._levels[0].device, non_blocking=True)

    def put(self, keys: list[Key], cameras: list[Tensor]) -> None:
        slots = self._indices([self._slots.setdefault(key, len(self._slots)) for key in keys])
        for levels, scales, features in zip(self._levels, self._scales, cameras, strict=True):
            sizes = features.abs()
            largest = sizes.amax(dim=tuple(range(1, sizes.ndim - 1)), keepdim=True) if sizes.ndim > 2 else sizes
            scales[slots] = largest.clamp(min=1e-20) / 127
            levels[slots] = (features / scales[slots]).round_().char()

    def take(self, keys: list[Key]) -> list[Tensor]:
        slots = self._indices([self._slots[key] for key in keys])
        return [
            levels.index_select(0, slots).float().mul_(scales[slots])
            for levels, scales in zip(self._levels, self._scales, strict=True)
        ]
