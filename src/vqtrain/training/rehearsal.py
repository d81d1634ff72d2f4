"""Two samples through both phases before step 1, so that phase 2 cannot fail, or learn wrongly, hours from now."""

import copy

import torch
from torch import Tensor, nn

from vqtrain.errors import UsageError, first_line
from vqtrain.learning.batches import Batches, map_tensors
from vqtrain.policy.losses import Batch, TokenizerLoss, TransformerLoss
from vqtrain.policy.model import VQBeT
from vqtrain.policy.precision import without_tf32

_CPU = torch.device("cpu")
# Far above what rounding does, even to a ResNet-50's gradients. A wrong kernel is off by about the whole value.
_TOLERANCE = 0.2


def rehearse(model: VQBeT, batches: Batches, is_bf16: bool) -> None:
    """`model` is left as it is."""
    batch, device = map_tensors(batches.on_host(0, 0, observes=True)[0], lambda tensor: tensor[:2]), batches.device
    try:
        _results(copy.deepcopy(model), batch, device, is_bf16)
        wrong = disagreement(model, batch, device) if device != _CPU else None
    except (ValueError, NotImplementedError) as error:
        raise UsageError(
            f"The model cannot train with these settings: {first_line(error)}. "
            "Try a larger --batch_size or --policy.image_size, or another --policy.device."
        ) from error
    if wrong:
        raise UsageError(
            f"PyTorch {torch.__version__} computes wrongly on {device}, so the policy would learn wrongly: {wrong}. "
            "Pass --policy.device=cpu, or update PyTorch and the device's driver."
        )


def _results(model: VQBeT, batch: Batch, device: torch.device, is_bf16: bool = False) -> dict[str, Tensor]:
    """Each phase's loss, and each parameter's gradient."""
    model, batch = model.to(device).train(), map_tensors(batch, lambda tensor: tensor.to(device))
    results = {}
    for phase, loss in (("tokenizer", TokenizerLoss(model)), ("transformer", TransformerLoss(model))):
        with torch.autocast(device.type, torch.bfloat16, enabled=is_bf16):
            value = loss(batch).loss
        value.backward()
        results[f"the {phase}'s loss"] = value.detach()
    return results | {f"the gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}


def disagreement(model: VQBeT, batch: Batch, device: torch.device) -> str | None:
    """Which result differs most between `device` and the CPU, if that is by more than rounding."""
    model = copy.deepcopy(model).to(_CPU)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0  # Each device draws its own.
    # A new model's codes are all equal, and devices break ties differently.
    quantizer = model.tokenizer.quantizer
    quantizer.revive(torch.randn(quantizer.codebooks.shape, generator=torch.Generator().manual_seed(0)))
    with without_tf32():
        expected, found = (_results(copy.deepcopy(model), batch, place) for place in (_CPU, device))
    # Some gradients are zero but for rounding, such as that of a bias before a softmax.
    floor = 1e-3 * max(float(value.norm()) for name, value in expected.items() if "gradient" in name)
    errors = {
        name: float(((found[name].cpu() - value).norm() / (value.norm() + floor)).nan_to_num(torch.inf, torch.inf))
        for name, value in expected.items()
        if value.isfinite().all()
    }
    worst = max(errors, key=errors.__getitem__, default=None)
    return f"{worst} is {errors[worst]:.0%} off the CPU's" if worst and errors[worst] > _TOLERANCE else None
