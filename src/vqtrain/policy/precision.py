"""Where lower precision must not go."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor


def in_float32(like: Tensor) -> AbstractContextManager[object]:
    """bf16's 8 bits would place a joint or a keypoint only to a 256th of its range."""
    return nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)


@contextmanager
def tf32(is_allowed: bool) -> Iterator[None]:
    """Whether a GPU's float32 products and convolutions round their factors to 11 bits.

    Set through torch's older interface, since torch.compile fails under the newer (pytorch/pytorch#166387). The
    caller may have used either, so what both showed is put back.
    """
    backends: Any = torch.backends
    newer = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    parents = [backends.cudnn, backends.mkldnn, backends.cudnn, backends.cudnn]
    # An inherited value reads like any other, and must go on following its parent.
    precisions = [
        "none" if own.fp32_precision == parent.fp32_precision else own.fp32_precision
        for own, parent in zip(newer, parents, strict=True)
    ]
    products = "highest"
    convolutions = True
    # The older interface cannot be read once the newer has been used. It then still holds its defaults.
    with suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = is_allowed
    backends.mkldnn.matmul.fp32_precision = "none"  # Or torch takes the CPU's own setting for a mix of interfaces.
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        backends.cudnn.allow_tf32 = convolutions
        for own, precision in zip(newer, precisions, strict=True):
            own.fp32_precision = precision


@contextmanager
def without_tf32() -> Iterator[None]:
    with tf32(False) if torch.cuda.is_initialized() else nullcontext():
        yield
