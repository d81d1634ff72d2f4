"""What the losses read."""

from typing import NamedTuple

from torch import Tensor

from vqtrain.observation import Observation


class Batch(NamedTuple):
    """Raw samples, and what the transforms and the loss terms added to them."""

    observation: Observation
    actions: Tensor  # (B, L, A)
    is_padding: Tensor  # (B, L), true outside the episode
    draws: dict[str, Tensor]  # every random draw but dropout's. One that is missing is not applied.
    targets: dict[str, Tensor]  # by loss term
    cached_features: list[Tensor]  # under a frozen encoder, in place of the frames: (B, F, ...) for each camera
