"""BatchNorm over all ranks' samples. torch's SyncBatchNorm works only on GPUs."""

import contextlib
import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode


class _Sum(torch.autograd.Function):
    """Over the ranks. Every rank's loss depends on the sum, so its gradient is a sum too."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Sum.forward(context, gradient)


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.batch_norm` in training, with the statistics of all ranks."""
    values = x.float().movedim(1, -1)
    variance, mean = torch.var_mean(values.flatten(0, -2), dim=0, correction=0)
    # Sums of squares lose precision when the mean is large, so these few numbers use float64.
    moments = torch.stack([torch.ones_like(mean).double(), mean.double(), variance + mean.double().square()])
    count, total, squares = _Sum.apply(moments * (x.numel() // x.shape[1]))  # type: ignore[no-untyped-call]
    mean = (total / count).float()
    variance = (squares / count - (total / count).square()).float()
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * (count / (count - 1)).float(), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return torch.addcmul((0 if bias is None else bias) - mean * scale, values, scale).movedim(-1, 1).to(x.dtype)


class _SharedStatistics(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if function is F.batch_norm else function)(*args, **(kwargs or {}))


def _forward(norm: _BatchNorm, x: Tensor) -> Any:
    """The layer's own `forward` runs, since a subclass may do more there: timm's add an activation."""
    with _SharedStatistics() if norm.training else contextlib.nullcontext():
        return type(norm).forward(norm, x)


def share_batch_norms(module: nn.Module) -> None:
    for norm in module.modules():
        if isinstance(norm, _BatchNorm):
            norm.forward = functools.partial(_forward, norm)  # type: ignore[method-assign]
