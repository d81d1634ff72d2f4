"""The Muon optimizer: momentum whose singular values are all brought close to 1.

We do not use torch's version, which always multiplies in bfloat16. On a CPU without those instructions, that alone
takes fifteen times as long as the rest of a step.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

_MOMENTUM = 0.95
# The quintic Newton-Schulz iteration of Jordan et al. (2024).
_LINEAR = 3.4445
_CUBIC = -4.7750
_QUINTIC = 2.0315
_ITERATIONS = 5
# Gives an update the size of AdamW's, so that both can share a rate (Liu et al., 2025).
_ADAMW_RMS = 0.2
# A matrix whose shorter side is a multiple of this is orthogonalized in blocks, which trains equally well.
_BLOCK_MULTIPLE = 128
_N_BLOCKS = 4


def _orthogonalizers(grams: Tensor) -> Tensor:
    """For each Gram matrix X Xᵀ, the symmetric matrix by which the whole Newton-Schulz iteration multiplies X.

    Iterating on these small square matrices is cheaper than on X, and batches matrices of different widths.
    """
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(dim=1).clamp(min=1e-14)[:, None, None]
    grams = grams / squared_norms
    # Each iteration multiplies X by _LINEAR + terms.
    terms = torch.baddbmm(grams, grams, grams, beta=_CUBIC, alpha=_QUINTIC)
    product = terms.clone()
    product.diagonal(dim1=1, dim2=2).add_(_LINEAR)
    for _ in range(_ITERATIONS - 1):
        half = torch.baddbmm(grams, terms, grams, beta=_LINEAR)
        grams = torch.baddbmm(half, half, terms, beta=_LINEAR)
        terms = torch.baddbmm(grams, grams, grams, beta=_CUBIC, alpha=_QUINTIC)
        product = torch.baddbmm(product, terms, product, beta=_LINEAR)
    return product.mul_(squared_norms.rsqrt())


def _blocks(matrix: Tensor) -> Tensor:
    """A view (blocks, shorter side, longer side). Four blocks take a sixteenth of the iteration's work."""
    wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    return torch.unflatten(wide, 0, (1 if len(wide) % _BLOCK_MULTIPLE else _N_BLOCKS, -1))


def _joined(blocks: Tensor, like: Tensor) -> Tensor:
    """The inverse of `_blocks`, for a weight whose first axis is its rows."""
    wide = blocks.flatten(0, 1)
    return (wide if len(wide) == len(like) else wide.T).reshape_as(like)


def _orthogonalized(stacks: list[Tensor]) -> list[Tensor]:
    """Orthogonalizes stacks of wide matrices with equally many rows, and scales them to the size of AdamW's updates."""
    # The iteration magnifies an error in X Xᵀ up to 200,000 times, so CUDA must not round it to TF32. Double precision
    # avoids that without switching TF32 off, which would also affect the threads that encode images.
    precise = [x.double() if x.is_cuda else x for x in stacks]
    factors = _orthogonalizers(torch.cat([x.bmm(x.mT) for x in precise])).split([len(x) for x in stacks])
    return [
        x.baddbmm(factor, x, beta=0, alpha=_ADAMW_RMS * math.sqrt(x.shape[2])).to(stacks[0].dtype)
        for x, factor in zip(precise, factors, strict=True)
    ]


def _shape_groups(blocks: list[Tensor]) -> list[list[list[int]]]:
    """The indices of `blocks`, grouped by their number of rows and then by their shape."""
    by_rows: dict[int, dict[torch.Size, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, block in enumerate(blocks):
        by_rows[block.shape[1]][block.shape].append(index)
    return [list(by_shape.values()) for by_shape in by_rows.values()]


def _updates(momenta: list[Tensor]) -> list[Tensor]:
    """Each momentum, orthogonalized. Matrices with the same number of rows share one batched iteration."""
    blocks = [_blocks(momentum.flatten(1)) for momentum in momenta]
    updates = {}
    for groups in _shape_groups(blocks):
        stacks = [torch.cat([blocks[index] for index in group]) for group in groups]
        for group, stack in zip(groups, _orthogonalized(stacks), strict=True):
            for index, update in zip(group, stack.chunk(len(group)), strict=True):
                updates[index] = _joined(update, like=momenta[index])
    return [updates[index] for index in range(len(momenta))]


def _channels_last(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views in the order in which a convolution's weight is stored, so that flattening them copies nothing."""
    return [tensor.movedim(1, -1) for tensor in tensors]


class Muon(Optimizer):
    """A convolution's weight counts as a matrix with a row for each filter. The rate may be a tensor."""

    def __init__(self, weights: ParamsT, lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    def _nesterov_momenta(self, weights: list[Tensor]) -> tuple[Tensor, ...]:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        return torch._foreach_lerp(gradients, momenta, _MOMENTUM)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            used = [weight for weight in group["params"] if weight.grad is not None]
            if not used:
                continue
            updates = _updates(_channels_last(self._nesterov_momenta(used)))
            weights = _channels_last(used)
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_mul_(updates, group["lr"])
            torch._foreach_sub_(weights, updates)
