"""Context managers that turn reduced precision on or off."""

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

    It uses torch's older interface, because torch.compile fails with the newer one (pytorch/pytorch#166387). The
    caller may have used either, so the settings of both are restored.
    """
    backends: Any = torch.backends
    newer = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    parents = [backends.cudnn, backends.mkldnn, backends.cudnn, backends.cudnn]
    # An inherited value looks like an explicit one, but must keep following its parent.
    precisions = [
        "none" if backend.fp32_precision == parent.fp32_precision else backend.fp32_precision
        for backend, parent in zip(newer, parents, strict=True)
    ]
    products = "highest"
    convolutions = True
    # The older interface cannot be read once the newer has been used. It then still holds its defaults.
    with suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = is_allowed
    # Otherwise torch mistakes the CPU's setting for a mix of the two interfaces.
    backends.mkldnn.matmul.fp32_precision = "none"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        backends.cudnn.allow_tf32 = convolutions
        for backend, precision in zip(newer, precisions, strict=True):
            backend.fp32_precision = precision


@contextmanager
def without_tf32() -> Iterator[None]:
    with tf32(False) if torch.cuda.is_initialized() else nullcontext():
        yield
