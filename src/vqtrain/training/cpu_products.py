"""Float32 matrix products by oneDNN on AMD's processors, where torch's own choice, MKL, can take twice as long."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


@contextmanager
def _by_onednn() -> Iterator[None]:
    # Only allowing bf16 makes torch call oneDNN, which then stays in float32 unless the processor has AMX.
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before


@functools.cache
def _onednn_pays() -> bool:
    """And keeps every bit, which a later processor or oneDNN may not."""
    capabilities = getattr(torch.cpu, "get_capabilities", dict[str, str])()  # Missing from torch 2.9.
    if not capabilities.get("cpu_name", "").startswith("AMD"):
        return False
    numbers = torch.linspace(1, 2, 256 * 256).view(256, 256)
    with _by_onednn():
        return torch.equal(numbers @ torch.eye(256), numbers)


def fastest_products(device: torch.device) -> AbstractContextManager[None]:
    return _by_onednn() if device.type == "cpu" and _onednn_pays() else nullcontext()
