"""Where bf16 must not go. Its 8 bits would place a joint or a keypoint only to a 256th of its range."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def in_float32(like: Tensor) -> AbstractContextManager[object]:
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext()
