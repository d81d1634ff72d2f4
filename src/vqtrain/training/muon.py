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
    x: Tensor = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x


def _is_tall(weight: Tensor) -> bool:
    """A convolution's weight counts as a matrix with a row for each filter."""
    return len(weight) > weight[0].numel()


class Muon(Optimizer):
    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    def _direction(self, weight: Tensor, gradient: Tensor) -> Tensor:
        """Nesterov momentum, as a matrix that is no taller than wide."""
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        direction = gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
        return direction.T if _is_tall(weight) else direction

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)
            for weight in group["params"]:
                direction = self._direction(weight, weight.grad)
                by_shape[direction.shape][weight] = direction
            for (_, width), directions in by_shape.items():
                updates = _orthogonalize(torch.stack(list(directions.values())))
                for weight, update in zip(directions, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(
                        (update.T if _is_tall(weight) else update).reshape_as(weight),
                        alpha=group["lr"] * _ADAMW_RMS * math.sqrt(width),
                    )
