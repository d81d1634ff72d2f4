"""The terms of the transformer's loss. `losses.py` runs the forward pass and computes their weighted sum.

To add a built-in term, register a `LossTerm` here and give it a weight in `loss_weights` in `method.py`. A term from
another package needs no change to vqtrain: see `docs/guides/extending.md`.
"""

from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vqtrain.learning import settings
from vqtrain.learning.batch import Batch
from vqtrain.learning.future_states import N_FUTURE_STATES, FutureStates
from vqtrain.learning.setup import Setup
from vqtrain.learning.transforms import Timesteps
from vqtrain.learning.waypoints import waypoint_targets
from vqtrain.policy.history import N_STAGES, Summary, stage_centres
from vqtrain.policy.model import VQBeT
from vqtrain.policy.waypoints import Estimates
from vqtrain.registry import Registry

_SMALLEST_ERROR = 1e-3


class WaypointPass(NamedTuple):
    estimates: Estimates
    target: Tensor  # (B, J): the transformer's input in training. The recorded waypoint if known, else the estimate.
    is_known: Tensor  # (B, 1)


class ForwardPass(NamedTuple):
    """The model's outputs for a batch, and their targets."""

    cameras: list[Tensor]  # each camera's features (B, F, D)
    past: Summary | None  # the memory's summary of the history
    waypoints: WaypointPass | None
    hidden: Tensor  # (B, Q, D): the transformer's outputs
    logits: Tensor  # (B, Q, G, K)
    true_codes: Tensor  # (B, Q, G)
    chunks: Tensor  # (B, Q, C, A), scaled
    true_chunks: Tensor
    is_counted: Tensor  # (B, Q, C): 0 for an action that only pads a chunk, else 1


class Targets(Protocol):
    """An array with an entry for each timestep of the dataset, or anything that is indexed like one."""

    def __getitem__(self, timesteps: Timesteps, /) -> NDArray[Any]: ...


class LossTerm(nn.Module):
    """One loss term, with its targets and any layers that only it needs. Do not store `model` in it."""

    def __init__(self, model: VQBeT) -> None:
        super().__init__()

    @staticmethod
    def targets(setup: Setup) -> Targets | None:
        """Targets other than the recorded actions. A batch gets those of its samples as `batch.targets[NAME]`."""
        return None

    def forward(self, outputs: ForwardPass, batch: Batch) -> Tensor:
        """The unweighted loss. It must be a mean over all samples, to be averaged over micro-batches and ranks."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def metrics(self, outputs: ForwardPass, batch: Batch) -> dict[str, Tensor]:
        """Extra batch means to log."""
        return {}


LOSS_TERMS = Registry(LossTerm, "loss term", "policy.loss_terms")
register_loss_term = LOSS_TERMS.register


@register_loss_term("code")
class CodeLoss(LossTerm):
    """The focal loss of each residual layer's code."""

    def __init__(self, model: VQBeT) -> None:
        super().__init__(model)
        self.primary_weight = model.config.primary_code_loss_weight
        self.secondary_weight = model.config.secondary_code_loss_weight

    def _by_layer(self, outputs: ForwardPass) -> Tensor:
        log_likelihood = outputs.logits.log_softmax(dim=-1).gather(-1, outputs.true_codes[..., None]).squeeze(-1)
        focal = -((1 - log_likelihood.exp()) ** 2) * log_likelihood
        return (focal * outputs.is_counted.mean(dim=-1, keepdim=True)).mean(dim=(0, 1))

    def forward(self, outputs: ForwardPass, batch: Batch) -> Tensor:
        by_layer = self._by_layer(outputs)
        return self.primary_weight * by_layer[0] + self.secondary_weight * by_layer[1:].sum()

    def metrics(self, outputs: ForwardPass, batch: Batch) -> dict[str, Tensor]:
        by_layer = {f"code_loss_{layer}": value for layer, value in enumerate(self._by_layer(outputs), 1)}
        is_right = outputs.logits[:, :, 0].argmax(dim=-1) == outputs.true_codes[..., 0]
        return by_layer | {"code_accuracy": is_right.float().mean()}


@register_loss_term("offset")
class OffsetLoss(LossTerm):
    """The absolute error of the predicted chunk."""

    def forward(self, outputs: ForwardPass, batch: Batch) -> Tensor:
        return ((outputs.chunks - outputs.true_chunks).abs() * outputs.is_counted[..., None]).mean()


@register_loss_term("waypoint")
class WaypointLoss(LossTerm):
    """Each estimator's L1 error, plus a calibration loss on the error that it predicts for itself."""

    targets = staticmethod(waypoint_targets)

    def forward(self, outputs: ForwardPass, batch: Batch) -> Tensor:
        assert outputs.waypoints is not None
        estimates, target, is_known = outputs.waypoints
        errors = (estimates.poses - target).abs()
        # In log space, the calibration loss measures a ratio, so it does not depend on the size of the error.
        calibration = (estimates.log_errors - (errors.detach() + _SMALLEST_ERROR).log()).abs()
        loss = (errors * is_known).sum(dim=0).mean()
        return loss + settings.CALIBRATION_WEIGHT * (calibration * is_known).sum(dim=0).mean()


@register_loss_term("outline")
class OutlineLoss(LossTerm):
    """An auxiliary loss: predict the episode's future states from the camera features alone.

    The next actions can mostly be predicted from the state, so their loss teaches the encoder little. The later states
    depend on where the objects lie, so this loss makes the encoder find them.
    """

    def __init__(self, model: VQBeT) -> None:
        super().__init__(model)
        camera_width = sum(encoder.width for encoder in model.encoders)
        self.linear = nn.Linear(camera_width, N_FUTURE_STATES * len(model.features.state_names))

    @staticmethod
    def targets(setup: Setup) -> Targets:
        return FutureStates(setup.curriculum, setup.features.takes_task)

    def forward(self, outputs: ForwardPass, batch: Batch) -> Tensor:
        states = batch.targets["outline"]
        predicted: Tensor = self.linear(torch.cat([features[:, -1] for features in outputs.cameras], dim=-1))
        return ((predicted.reshape_as(states) - states.nan_to_num()).abs() * states.isfinite()).mean()


@register_loss_term("stage")
class StageLoss(LossTerm):
    """The cross-entropy of the task's stage, at every step of the history. This dense signal teaches counting.

    Its targets depend on the history that is drawn, so `HistoryAugmentation` adds them.
    """

    def forward(self, outputs: ForwardPass, batch: Batch) -> Tensor:
        assert outputs.past is not None
        progress = batch.targets["progress"][..., None]
        gaps = (N_STAGES - 1) * (progress - stage_centres(progress.device)).abs()
        # A soft label over the two nearest stages. It is all 0 where the progress is unknown.
        shares = (1 - gaps).clamp(min=0).nan_to_num()
        return -(shares * outputs.past.stage_logits.log_softmax(dim=-1)).sum(dim=-1).mean()
