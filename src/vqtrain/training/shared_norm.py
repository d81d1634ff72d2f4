"""BatchNorm over all ranks' samples. torch's SyncBatchNorm does that on GPUs alone."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class _Sum(torch.autograd.Function):
    """Over the ranks. Every rank's loss depends on the sum, so its gradient is a sum too."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Sum.forward(context, gradient)


def _normalize(norm: _BatchNorm, x: Tensor) -> Tensor:
    if not norm.training:
        return type(norm).forward(norm, x)
    values = x.float().movedim(1, -1)
    variance, mean = torch.var_mean(values.flatten(0, -2), dim=0, correction=0)
    # Sums of squares cancel where the mean is large, which these few numbers can afford in float64.
    moments = torch.stack([torch.ones_like(mean).double(), mean.double(), variance + mean.double().square()])
    count, total, squares = _Sum.apply(moments * (x.numel() // x.shape[1]))  # type: ignore[no-untyped-call]
    mean, variance = (total / count).float(), (squares / count - (total / count).square()).float()
    if norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            share = norm.momentum or 1 / norm.num_batches_tracked
            norm.running_mean.lerp_(mean, share)
            norm.running_var.lerp_(variance * (count / (count - 1)).float(), share)
    scale = (variance + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    return torch.addcmul((norm.bias if norm.affine else 0) - mean * scale, values, scale).movedim(-1, 1).to(x.dtype)


def share_batch_norms(module: nn.Module) -> None:
    for norm in module.modules():
        if isinstance(norm, _BatchNorm):
            norm.forward = functools.partial(_normalize, norm)  # type: ignore[method-assign]
