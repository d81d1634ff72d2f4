"""A training batch: the input of the losses."""

from typing import NamedTuple

from torch import Tensor

from vqtrain.observation import Observation


class Batch(NamedTuple):
    """Raw samples, and what the transforms and the loss terms added to them."""

    observation: Observation
    actions: Tensor  # (B, L, A)
    is_padding: Tensor  # (B, L), true outside the episode
    draws: dict[str, Tensor]  # random values by `Transform.draw_name`. A missing one is not applied.
    targets: dict[str, Tensor]  # by loss term
    cached_features: list[Tensor]  # with a frozen encoder, these replace the images: (B, F, ...) for each camera
