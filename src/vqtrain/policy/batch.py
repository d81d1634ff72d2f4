"""What the losses read."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_map_only

from vqtrain.observation import Observation

Tree = TypeVar("Tree")


class Batch(NamedTuple):
    """Raw samples, and what the transforms of `learning/transforms.py` added to them."""

    observation: Observation
    actions: Tensor  # (B, L, A)
    is_padding: Tensor  # (B, L), true outside the episode
    draws: dict[str, Tensor]  # every random draw but dropout's. One that is missing is not applied.
    targets: dict[str, Tensor]  # by loss term
    cached_features: list[Tensor]  # under a frozen encoder, in place of the frames: (B, F, ...) for each camera


def map_tensors(batches: Tree, change: Callable[[Tensor], Any]) -> Tree:
    changed: Tree = tree_map_only(Tensor, change, batches)
    return changed
