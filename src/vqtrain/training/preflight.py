"""The preflight check: two samples go through both phases before step 1, so that a problem shows now, not in hours."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from vqtrain.errors import UsageError, first_line
from vqtrain.learning.batch import Batch
from vqtrain.learning.batches import Batches
from vqtrain.learning.losses import TokenizerLoss, TransformerLoss
from vqtrain.learning.optimizers import for_tokenizer, take_step
from vqtrain.learning.phases import Pace, transformer_phase
from vqtrain.learning.setup import Setup
from vqtrain.policy.model import VQBeT
from vqtrain.policy.precision import without_tf32

_CPU = torch.device("cpu")
_RATE = 0.01


def preflight(model: VQBeT, batches: Batches, is_bf16: bool, tolerance: float | None) -> None:
    """`model` is not changed. `tolerance` should be far above rounding errors: a wrong kernel is off by about 1."""
    batch = batches.same_on_every_rank(0, 2, observes=True)
    device = batches.device
    try:
        _results(trial := copy.deepcopy(model).train(), batch, device, is_bf16)
        _updates(trial, batches.setup, device)
        compares = tolerance and device != _CPU
        name, error = largest_difference(model, batch, batches.setup, device) if compares else ("", 0)
    except (ValueError, NotImplementedError) as failure:
        raise UsageError(
            f"The model cannot train with these settings: {first_line(failure)}. "
            "Try a larger --batch_size or --policy.image_size, or another --policy.device."
        ) from failure
    if tolerance and error > tolerance:
        raise UsageError(
            f"PyTorch {torch.__version__} gives wrong results on {device}, so training would be wrong: {name} differs "
            f"from the CPU's by {error:.0%}. Pass --policy.device=cpu, or update PyTorch and the device's driver. To "
            "accept the difference, raise --device_tolerance."
        )


def _results(model: VQBeT, batch: Batch, device: torch.device, is_bf16: bool = False) -> dict[str, Tensor]:
    """Each phase's loss, and each parameter's gradient."""
    model = model.to(device)
    batch = tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
    results = {}
    for phase, loss in (("tokenizer", TokenizerLoss(model)), ("transformer", TransformerLoss(model))):
        with torch.autocast(device.type, torch.bfloat16, enabled=is_bf16):
            value = loss(batch).loss
        value.backward()
        results[f"the {phase}'s loss"] = value.detach()
    return results | {f"the gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}


def _updates(model: VQBeT, setup: Setup, device: torch.device) -> dict[str, Tensor]:
    """How a step of each phase's optimizers moves the weights, and how their average follows.

    The gradients are random, because Adam would turn the rounding error of a real gradient near zero into a full step.
    """
    model = model.to(device)
    source = torch.Generator().manual_seed(0)
    before = copy.deepcopy(model)
    first = for_tokenizer(model)
    second = transformer_phase(model, setup)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter).copy_(torch.randn(parameter.shape, generator=source))
    take_step([*first, *second.optimizers], _RATE)
    second.after_update(Pace(1, _RATE, average_weight=0.5), {})
    return {
        f"the {what} of {name}": (weight - old).detach()
        for what, moved in (("update", model), ("average", second.policy_model))
        for (name, weight), old in zip(moved.named_parameters(), before.parameters(), strict=True)
    }


def _results_and_updates(model: VQBeT, batch: Batch, setup: Setup, device: torch.device) -> dict[str, Tensor]:
    return _results(copy.deepcopy(model), batch, device) | _updates(copy.deepcopy(model), setup, device)


def largest_difference(model: VQBeT, batch: Batch, setup: Setup, device: torch.device) -> tuple[str, float]:
    """Which result differs most between `device` and the CPU, and by what share."""
    model = copy.deepcopy(model).to(_CPU)
    for module in model.modules():
        # No dropout of any kind, since each device draws its own. cuDNN's recurrent layers learn in training mode only.
        module.training = isinstance(module, _BatchNorm | nn.RNNBase)
    # A new model's codes are all equal, and devices break ties differently.
    quantizer = model.tokenizer.quantizer
    quantizer.revive(torch.randn(quantizer.codebooks.shape, generator=torch.Generator().manual_seed(0)))
    with without_tf32():
        expected = _results_and_updates(model, batch, setup, _CPU)
        found = _results_and_updates(model, batch, setup, device)
    # Some gradients are zero except for rounding errors, such as that of a bias before a softmax.
    gradient_floor = 1e-3 * max(float(value.norm()) for name, value in expected.items() if "gradient" in name)
    errors = {}
    for name, value in expected.items():
        if value.isfinite().all():
            floor = gradient_floor if "gradient" in name else 1e-6
            error = (found[name].cpu() - value).norm() / (value.norm() + floor)
            errors[name] = float(error.nan_to_num(torch.inf, torch.inf))
    return max(errors.items(), key=lambda pair: pair[1], default=("", 0))
