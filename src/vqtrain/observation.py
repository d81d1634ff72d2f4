"""The input of a policy. Training batches, `Policy`, ONNX and held-out scoring all build one."""

from typing import NamedTuple

from torch import Tensor


class Observation(NamedTuple):
    state: Tensor  # (B, N, S), in the dataset's units
    images: list[Tensor]  # per camera, uint8 (B, F, H, W, 3)
    # Instead of images, each camera's features (B, F, D), from a caller that encodes each image as it arrives.
    encoded: list[Tensor] | None = None
    task: Tensor | None = None  # (B,): 0 for none, else the task's number in the policy, from 1
    history: Tensor | None = None  # (B, H, S): for a policy with a memory, the states up to the newest, oldest first
