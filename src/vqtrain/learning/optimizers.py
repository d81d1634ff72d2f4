"""Each phase's optimizers and learning rate, and their state as named tensors."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from vqtrain.learning.muon import Muon
from vqtrain.policy.model import VQBeT


def warmup_then_cosine(done: int, warmup: int, total: int) -> float:
    """The share of the peak rate for the update that follows `done` of `total`. The cosine ends with the run."""
    if done < warmup:
        return (done + 1) / warmup
    return 0.5 * (1 + math.cos(math.pi * (done - warmup) / (total - warmup)))


def for_tokenizer(model: VQBeT) -> list[Optimizer]:
    policy = model.config
    rate, decay = policy.optimizer_vqvae_lr, policy.optimizer_vqvae_weight_decay
    return [Adam(model.tokenizer.parameters(), rate, policy.optimizer_betas, policy.optimizer_eps, decay, fused=True)]


def _is_hidden_weight(name: str, parameter: Tensor) -> bool:
    """The transformer's blocks and the cameras' filters, but for those that read the three colours."""
    if parameter.ndim == 4:
        return (".backbone." in name or ".context." in name) and parameter.shape[1] > 3
    return parameter.ndim == 2 and (name.startswith("transformer.blocks.") or ".reduce." in name)


def for_transformer(model: VQBeT, kind: str) -> list[Optimizer]:
    policy = model.config
    decayed, undecayed, orthogonalized = [], [], []
    pretrained = [p for encoder in model.encoders for p in encoder.pretrained_parameters() if p.requires_grad]
    spared = set(pretrained) if policy.optimizer_lr_backbone else set()
    for name, parameter in model.named_parameters():
        if name.startswith("tokenizer.") or not parameter.requires_grad or parameter in spared:
            continue
        if kind == "muon" and _is_hidden_weight(name, parameter):
            orthogonalized.append(parameter)
        # LeRobot's Adam spares only the transformer's biases and norms.
        elif name == "transformer.positions" or (
            parameter.ndim == 1 and (kind != "adam" or name.startswith("transformer."))
        ):
            undecayed.append(parameter)
        else:
            decayed.append(parameter)
    rate, decay = policy.optimizer_lr, policy.optimizer_weight_decay
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
    if spared:  # The rate that suits new weights would wash these out.
        groups.append({"params": pretrained, "lr_share": min(1, (policy.optimizer_lr_backbone or rate) / rate)})
    adam = (Adam if kind == "adam" else AdamW)(
        groups, rate, policy.optimizer_betas, policy.optimizer_eps, decay, fused=True
    )
    return [adam, Muon(orthogonalized, rate, decay)] if orthogonalized else [adam]


def take_step(optimizers: list[Optimizer], rate: float | Tensor) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * group["lr_share"] if "lr_share" in group else rate
        optimizer.step()
        optimizer.zero_grad()


def state_of(optimizers: list[Optimizer], model: nn.Module) -> dict[str, Tensor]:
    """Keyed `<parameter>/<quantity>`. Rates and betas are left out: they follow from the config."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    states = [(names[parameter], state) for optimizer in optimizers for parameter, state in optimizer.state.items()]
    return {f"{name}/{quantity}": value for name, state in states for quantity, value in state.items()}


def load_state(optimizers: list[Optimizer], model: nn.Module, saved: dict[str, Tensor]) -> None:
    parameters = dict(model.named_parameters())
    owners = {p: optimizer for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    for key, value in saved.items():
        name, quantity = key.split("/")
        if (parameter := parameters[name]) in owners:
            # Fused kernels walk a parameter and its moments together, so the layouts in memory must match.
            placed = torch.empty_like(parameter if value.ndim else value, device=parameter.device).copy_(value)
            owners[parameter].state[parameter][quantity] = placed
