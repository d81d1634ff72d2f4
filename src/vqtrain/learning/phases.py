"""The two phases, as values that one loop can run."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from vqtrain.learning import optimizers, settings
from vqtrain.learning.batches import Batches
from vqtrain.learning.losses import TokenizerLoss, TransformerLoss
from vqtrain.learning.setup import Setup
from vqtrain.policy.model import VQBeT


class Pace(NamedTuple):
    """The scheduled values of one update. A CUDA graph gets them as tensors."""

    step: int | Tensor
    rate: float | Tensor
    average_weight: float | Tensor = 0.0  # the share of the newest weights in the exponential moving average (EMA)


@dataclass
class Phase:
    name: str
    steps: range
    loss: nn.Module
    observes: bool  # whether it reads images and applies the transforms
    optimizers: list[Optimizer]
    pace: Callable[[int], Pace]
    before_update: Callable[[int], None]
    # Takes the loss's totals, added over micro-batches and ranks.
    after_update: Callable[[Pace, dict[str, Tensor]], None]
    # Metrics to log in addition to the loss terms.
    gauges: Callable[[], dict[str, Tensor]]
    model: VQBeT  # the one that is trained
    # The one that is evaluated, and saved as the policy: `model`, or the average of its weights.
    policy_model: VQBeT


def tokenizer_phase(model: VQBeT, setup: Setup, batches: Batches) -> Phase:
    policy = model.config
    quantizer = model.tokenizer.quantizer
    model.tokenizer.requires_grad_(True)

    @torch.no_grad()
    def revive_codes(step: int) -> None:
        n_done = step - 1
        is_early = n_done <= settings.REVIVAL_SHARE * len(setup.tokenizer_steps)
        if is_early and n_done % settings.STEPS_BETWEEN_REVIVALS == 0:
            shape = (policy.vqvae_n_layers, policy.vqvae_n_embed)
            batch = batches.same_on_every_rank(step, shape[0] * shape[1])
            chunks = model.targets(batch.actions, batch.observation.state)[:, policy.n_frames - 1]
            quantizer.revive(model.tokenizer.latents(chunks).unflatten(0, shape))

    return Phase(
        name="vqvae",
        steps=setup.tokenizer_steps,
        loss=TokenizerLoss(model),
        observes=False,
        optimizers=optimizers.for_tokenizer(model),
        pace=lambda step: Pace(step, policy.optimizer_vqvae_lr),
        before_update=revive_codes,
        after_update=lambda pace, totals: quantizer.update(totals["counts"], totals["sums"]),
        gauges=lambda: {f"code_usage_{n}": used.float().mean() for n, used in enumerate(quantizer.in_use(), 1)},
        model=model,
        policy_model=model,
    )


def transformer_phase(model: VQBeT, setup: Setup, average: VQBeT | None = None) -> Phase:
    """`average` continues a saved average of the weights."""
    policy = model.config
    steps = setup.transformer_steps
    model.tokenizer.requires_grad_(False)
    policy_model = (average or copy.deepcopy(model)) if policy.ema_decay else model
    averages = _learned(policy_model)
    latest = _learned(model)

    def update_average(pace: Pace, totals: dict[str, Tensor]) -> None:
        if policy_model is not model:
            torch._foreach_lerp_(averages, latest, [pace.average_weight] * len(latest))  # type: ignore[list-item]

    def pace(step: int) -> Pace:
        done = step - steps.start
        share = optimizers.warmup_then_cosine(done, policy.scheduler_warmup_steps or 0, len(steps))
        # The EMA decay starts low, so that the random initial weights are soon forgotten.
        return Pace(step, policy.optimizer_lr * share, 1 - min(policy.ema_decay, (done + 1) / (done + 10)))

    return Phase(
        name="transformer",
        steps=steps,
        loss=TransformerLoss(model),
        observes=True,
        optimizers=optimizers.for_transformer(model, setup.optimizer),
        pace=pace,
        before_update=lambda step: None,
        after_update=update_average,
        gauges=dict,
        model=model,
        policy_model=policy_model,
    )


def _learned(model: VQBeT) -> list[Tensor]:
    """What phase 2 changes: the parameters outside the tokenizer, and BatchNorm's statistics."""
    parameters = [
        parameter.detach()
        for name, parameter in model.named_parameters()
        if not name.startswith("tokenizer.") and parameter.requires_grad
    ]
    statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    return parameters + statistics
