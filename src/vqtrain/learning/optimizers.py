"""Each phase's optimizers and learning rate, and their state as named tensors."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from vqtrain.learning import settings
from vqtrain.learning.muon import Muon
from vqtrain.policy.model import VQBeT


def warmup_then_cosine(done: int, warmup: int, total: int) -> float:
    """The share of the peak rate for the update that follows `done` of `total`. The cosine ends with the run."""
    if done < warmup:
        return (done + 1) / warmup
    return 0.5 * (1 + math.cos(math.pi * (done - warmup) / (total - warmup)))


def for_tokenizer(model: VQBeT) -> list[Optimizer]:
    policy = model.config
    rate = policy.optimizer_vqvae_lr
    decay = policy.optimizer_vqvae_weight_decay
    return [Adam(model.tokenizer.parameters(), rate, policy.optimizer_betas, policy.optimizer_eps, decay, fused=True)]


def _is_in_a_block(name: str) -> bool:
    return name.startswith(("transformer.", "waypoints.")) and ".blocks." in name


def _is_in_an_estimator(name: str) -> bool:
    return name.startswith(("waypoints.of_pose.", "waypoints.of_distance."))


def _is_hidden_weight(name: str, parameter: Tensor) -> bool:
    """The matrices inside blocks, and the cameras' filters except those that read the three colours."""
    if parameter.ndim == 4:
        return (".backbone." in name or ".context." in name) and parameter.shape[1] > 3
    return parameter.ndim == 2 and (_is_in_a_block(name) or ".reduce." in name)


def _pretrained(model: VQBeT) -> set[Tensor]:
    """The weights to train gently, since the rate that suits new ones would wash them out."""
    encoders = model.encoders if model.config.optimizer_lr_backbone else []
    return {parameter for encoder in encoders for parameter in encoder.pretrained_parameters()}


def _rate_factors(model: VQBeT) -> dict[str, float]:
    """By the start of a parameter's name."""
    if not model.encoders:
        return {}
    encoder = model.encoders[0]
    factors = {"cameras.": encoder.rate_factor, "tokens.projection.weight": encoder.reader_rate_factor}
    for name, _ in model.named_parameters():
        if _is_in_an_estimator(name) and name.endswith(".input.weight") and not _is_in_a_block(name):
            factors[name] = encoder.reader_rate_factor
    if encoder.reader_rate_factor > 1:
        factors["loss_terms.outline.linear.weight"] = settings.OUTLINE_RATE_FACTOR
    return factors


def for_transformer(model: VQBeT, kind: str) -> list[Optimizer]:
    policy = model.config
    pretrained = _pretrained(model)
    rate = policy.optimizer_lr
    decay = policy.optimizer_weight_decay
    quicker = _rate_factors(model)
    # By whether Muon takes them, their share of the rate, and their decay.
    groups: dict[tuple[bool, float, float], list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if name.startswith("tokenizer.") or not parameter.requires_grad:
            continue
        if parameter in pretrained:
            groups[False, min(1, (policy.optimizer_lr_backbone or rate) / rate), decay].append(parameter)
            continue
        # LeRobot's Adam spares only the transformer's biases and norms.
        is_spared = name == "transformer.positions" or (
            parameter.ndim == 1 and (kind != "adam" or name.startswith("transformer."))
        )
        share = next((share for start, share in quicker.items() if name.startswith(start)), 1.0)
        own_decay = 0.0 if is_spared else decay * (settings.WAYPOINT_DECAY_FACTOR if _is_in_an_estimator(name) else 1)
        groups[kind == "muon" and _is_hidden_weight(name, parameter), share, own_decay].append(parameter)
    for_adam, for_muon = (
        [{"params": own, "lr_share": key[1], "weight_decay": key[2]} for key, own in groups.items() if key[0] == muon]
        for muon in (False, True)
    )
    adam = (Adam if kind == "adam" else AdamW)(
        for_adam, rate, policy.optimizer_betas, policy.optimizer_eps, decay, fused=True
    )
    return [adam, Muon(for_muon, rate, decay)] if for_muon else [adam]


def take_step(optimizers: list[Optimizer], rate: float | Tensor) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("lr_share", 1)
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
        if (parameter := parameters.get(name)) is not None and parameter in owners:
            # Fused kernels walk a parameter and its moments together, so the layouts in memory must match.
            placed = torch.empty_like(parameter if value.ndim else value, device=parameter.device).copy_(value)
            owners[parameter].state[parameter][quantity] = placed
