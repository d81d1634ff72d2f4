"""The two phases, as values that one loop can run."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from vqtrain.config.commands import TrainConfig
from vqtrain.policy.losses import TokenizerLoss, TransformerLoss
from vqtrain.policy.model import VQBeT
from vqtrain.training import optimizers
from vqtrain.training.batches import Batches

_STEPS_BETWEEN_REVIVALS = 20
# No code is revived late in the phase, when the decoder would have no time to learn it.
_REVIVAL_SHARE = 0.8


@dataclass
class Phase:
    name: str
    steps: range
    loss: nn.Module
    observes: bool  # whether it reads frames and augments
    optimizers: list[Optimizer]
    rate: Callable[[int], float]
    before_update: Callable[[int], None]
    # Takes the step and the loss's totals, added over micro-batches and ranks.
    after_update: Callable[[int, dict[str, Tensor]], None]
    # What to log beside the loss's own terms.
    gauges: Callable[[], dict[str, Tensor]]
    # The model that a checkpoint saves as the policy.
    published: VQBeT


def tokenizer_phase(model: VQBeT, config: TrainConfig, batches: Batches) -> Phase:
    policy, quantizer = config.policy, model.tokenizer.quantizer
    length = policy.n_vqvae_training_steps or 0
    model.tokenizer.requires_grad_(True)

    @torch.no_grad()
    def revive_codes(step: int) -> None:
        if (step - 1) % _STEPS_BETWEEN_REVIVALS == 0 and step - 1 <= _REVIVAL_SHARE * length:
            shape = (policy.vqvae_n_layers, policy.vqvae_n_embed)
            batch = batches.same_on_every_rank(step, shape[0] * shape[1])
            chunks = model.targets(batch.actions, batch.state)[:, policy.n_frames - 1]
            quantizer.revive(model.tokenizer.latents(chunks).unflatten(0, shape))

    return Phase(
        name="vqvae",
        steps=range(1, length + 1),
        loss=TokenizerLoss(model),
        observes=False,
        optimizers=optimizers.for_tokenizer(model, config),
        rate=lambda step: policy.optimizer_vqvae_lr,
        before_update=revive_codes,
        after_update=lambda step, totals: quantizer.update(totals["counts"], totals["sums"]),
        gauges=lambda: {f"code_usage_{n}": used.float().mean() for n, used in enumerate(quantizer.in_use(), 1)},
        published=model,
    )


def transformer_phase(model: VQBeT, config: TrainConfig, average: VQBeT | None = None) -> Phase:
    """`average` continues a saved average of the weights."""
    policy = config.policy
    steps = range((policy.n_vqvae_training_steps or 0) + 1, config.steps + 1)
    model.tokenizer.requires_grad_(False)
    published = (average or copy.deepcopy(model)) if policy.ema_decay else model
    averages, latest = _learned(published), _learned(model)

    def update_average(step: int, totals: dict[str, Tensor]) -> None:
        if published is not model:
            # A shorter memory at first, or the random initial weights would linger.
            done = step - steps.start
            torch._foreach_lerp_(averages, latest, 1 - min(policy.ema_decay, (done + 1) / (done + 10)))

    def rate(step: int) -> float:
        share = optimizers.warmup_then_cosine(step - steps.start, policy.scheduler_warmup_steps or 0, len(steps))
        return policy.optimizer_lr * share

    return Phase(
        name="transformer",
        steps=steps,
        loss=TransformerLoss(model),
        observes=True,
        optimizers=optimizers.for_transformer(model, config),
        rate=rate,
        before_update=lambda step: None,
        after_update=update_average,
        gauges=dict,
        published=published,
    )


def _learned(model: VQBeT) -> list[Tensor]:
    """What phase 2 changes: the parameters outside the tokenizer, and BatchNorm's statistics."""
    parameters = [
        parameter.detach() for name, parameter in model.named_parameters() if not name.startswith("tokenizer.")
    ]
    return parameters + [
        buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))
    ]
