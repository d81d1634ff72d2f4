"""Where lower precision must not go."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor


def in_float32(like: Tensor) -> AbstractContextManager[object]:
    """bf16's 8 bits would place a joint or a keypoint only to a 256th of its range."""
    return nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)


@contextmanager
def without_tf32() -> Iterator[None]:
    """A GPU's float32 products and convolutions otherwise round their factors to 11 bits."""
    if not torch.cuda.is_initialized():
        yield
        return
    products, convolutions = torch.backends.cuda.matmul, torch.backends.cudnn
    before = products.allow_tf32, convolutions.allow_tf32
    products.allow_tf32 = convolutions.allow_tf32 = False
    try:
        yield
    finally:
        products.allow_tf32, convolutions.allow_tf32 = before
