"""Muon: momentum whose singular values are all brought near 1.

Not torch's, which always multiplies in bfloat16. On a CPU without those instructions, that alone takes fifteen times as
long as the rest of a step.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

_MOMENTUM = 0.95
# The quintic Newton-Schulz iteration of Jordan et al. (2024).
_LINEAR, _CUBIC, _QUINTIC, _ITERATIONS = 3.4445, -4.7750, 2.0315, 5
# Gives an update the size of AdamW's, so that both can share a rate (Liu et al., 2025).
_ADAMW_RMS = 0.2


def _orthogonalize(matrices: Tensor) -> Tensor:
    """A stack of matrices that are no taller than wide."""
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class Muon(Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    def _direction(self, matrix: Tensor, gradient: Tensor) -> Tensor:
        """Nesterov momentum."""
        state = self.state[matrix]
        if not state:
            state["momentum"] = torch.zeros_like(matrix)
        return gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                by_shape[_wide(matrix).shape].append(matrix)
            for (_, width), matrices in by_shape.items():
                updates = _orthogonalize(torch.stack([_wide(self._direction(m, m.grad)) for m in matrices]))
                for matrix, update in zip(matrices, updates, strict=True):
                    matrix.mul_(1 - group["lr"] * group["weight_decay"])
                    _wide(matrix).sub_(update, alpha=group["lr"] * _ADAMW_RMS * math.sqrt(width))
