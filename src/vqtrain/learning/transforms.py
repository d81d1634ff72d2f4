"""The base class of data transforms. `method.py` lists those that a run applies to each batch of phase 2."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.learning.batch import Batch
from vqtrain.learning.setup import Setup
from vqtrain.registry import Registry

Timesteps = NDArray[np.int64]
# Gives this training step's random generator for a named purpose.
Generators = Callable[[str], np.random.Generator]


class Transform:
    """`draw` runs on the global batch and `apply` on each rank's part, so the number of ranks changes no result."""

    # The key of its draw in `Batch.draws`, for a transform that leaves `apply` to the model.
    draw_name: str

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        """An array with an entry for each of the `timesteps`. All randomness belongs here."""
        return timesteps

    def apply(self, batch: Batch, drawn: Tensor) -> Batch:
        """By default, stores the draw in the batch. The forward pass in `losses.py` then applies it on the device."""
        return batch._replace(draws=batch.draws | {self.draw_name: drawn})


TRANSFORMS = Registry(Transform, "transform", "policy.transforms")
register_transform = TRANSFORMS.register
