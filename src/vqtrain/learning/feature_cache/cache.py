"""Encoded images on the training device, by timestep, augmentation and camera."""

from typing import NamedTuple

import torch
from torch import Tensor


class Key(NamedTuple):
    timestep: int
    augmentation: int


class FeatureCache:
    """It keeps each number in one byte: 127 stands for the largest of its frame and channel."""

    def __init__(self, capacity: int, examples: list[Tensor]) -> None:
        """`examples` has one encoded frame of each camera."""
        self._levels = [one.new_empty(capacity, *one.shape, dtype=torch.int8) for one in examples]
        self._scales = [one.new_empty(capacity, *[1] * (one.ndim - 1), one.shape[-1]) for one in examples]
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
