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
    """The weights that get a low learning rate, because the normal one would erase their pretraining."""
    encoders = model.encoders if model.config.optimizer_lr_backbone else []
    return {parameter for encoder in encoders for parameter in encoder.pretrained_parameters()}


def _rate_factors(model: VQBeT) -> dict[str, float]:
    """Multipliers of the learning rate, by the prefix of a parameter's name."""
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


def _weight_decay(name: str, parameter: Tensor, kind: str, decay: float) -> float:
    if name == "transformer.positions":
        return 0.0
    # Biases and norms have no decay. LeRobot's Adam exempts only those of the transformer.
    if parameter.ndim == 1 and (kind != "adam" or name.startswith("transformer.")):
        return 0.0
    return decay * settings.WAYPOINT_DECAY_FACTOR if _is_in_an_estimator(name) else decay


def for_transformer(model: VQBeT, kind: str) -> list[Optimizer]:
    policy = model.config
    pretrained = _pretrained(model)
    rate = policy.optimizer_lr
    decay = policy.optimizer_weight_decay
    rate_factors = _rate_factors(model)
    # The key is (uses Muon, multiplier of the learning rate, weight decay).
    groups: dict[tuple[bool, float, float], list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if name.startswith("tokenizer.") or not parameter.requires_grad:
            continue
        if parameter in pretrained:
            groups[False, min(1, (policy.optimizer_lr_backbone or rate) / rate), decay].append(parameter)
            continue
        factor = next((factor for prefix, factor in rate_factors.items() if name.startswith(prefix)), 1.0)
        uses_muon = kind == "muon" and _is_hidden_weight(name, parameter)
        groups[uses_muon, factor, _weight_decay(name, parameter, kind, decay)].append(parameter)
    for_adam = []
    for_muon = []
    for (uses_muon, factor, group_decay), parameters in groups.items():
        group = {"params": parameters, "lr_share": factor, "weight_decay": group_decay}
        if uses_muon:
            for_muon.append(group)
        else:
            for_adam.append(group)
    adam_type = Adam if kind == "adam" else AdamW
    adam = adam_type(for_adam, rate, policy.optimizer_betas, policy.optimizer_eps, decay, fused=True)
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
            # Fused kernels iterate over a parameter and its moments together, so their memory layouts must match.
            placed = torch.empty_like(parameter if value.ndim else value, device=parameter.device).copy_(value)
            owners[parameter].state[parameter][quantity] = placed
