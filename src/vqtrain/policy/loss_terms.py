"""The terms of the transformer's loss. A new one is a subclass of `LossTerm`, listed in `loss_terms`."""

from typing import NamedTuple

from torch import Tensor

from vqtrain.policy.batch import Batch
from vqtrain.policy.history import N_STAGES, Summary, stage_centres
from vqtrain.policy.model import VQBeT
from vqtrain.policy.waypoints import Estimates

# Of learning each estimator's expected error, beside the error itself.
_CALIBRATION_WEIGHT = 0.02
_SMALLEST_ERROR = 1e-3
_STAGE_WEIGHT = 10.0


class WaypointPass(NamedTuple):
    estimates: Estimates
    target: Tensor  # (B, J), which the transformer is given in training: the recorded waypoint, or else the estimate
    is_known: Tensor  # (B, 1)


class ForwardPass(NamedTuple):
    """What the model computed for a batch, and what it should have."""

    cameras: list[Tensor]  # each camera's features (B, F, D)
    past: Summary | None
    waypoints: WaypointPass | None
    logits: Tensor  # (B, Q, G, K)
    true_codes: Tensor  # (B, Q, G)
    chunks: Tensor  # (B, Q, C, A), scaled
    true_chunks: Tensor
    is_counted: Tensor  # (B, Q, C): 0 for an action that only pads a chunk, else 1


class LossTerm:
    """Every mean is over the whole batch, masked parts included, so that micro-batches and ranks weigh the same."""

    def __init__(self, model: VQBeT) -> None:
        self.model = model
        self.config = model.config

    def __call__(self, forward: ForwardPass, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted loss, and unweighted values to log."""
        raise NotImplementedError


class CodeLoss(LossTerm):
    """The focal loss of each residual layer's code."""

    def __call__(self, forward: ForwardPass, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        log_likelihood = forward.logits.log_softmax(dim=-1).gather(-1, forward.true_codes[..., None]).squeeze(-1)
        focal = -((1 - log_likelihood.exp()) ** 2) * log_likelihood
        by_layer = (focal * forward.is_counted.mean(dim=-1, keepdim=True)).mean(dim=(0, 1))
        primary = self.config.primary_code_loss_weight * by_layer[0]
        secondary = self.config.secondary_code_loss_weight * by_layer[1:].sum()
        logged = {f"code_loss_{layer}": value for layer, value in enumerate(by_layer, 1)}
        is_right = forward.logits[:, :, 0].argmax(dim=-1) == forward.true_codes[..., 0]
        return primary + secondary, logged | {"code_accuracy": is_right.float().mean()}


class OffsetLoss(LossTerm):
    """The absolute error of the predicted chunk."""

    def __call__(self, forward: ForwardPass, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        loss = ((forward.chunks - forward.true_chunks).abs() * forward.is_counted[..., None]).mean()
        return self.config.offset_loss_weight * loss, {"offset_loss": loss}


class WaypointLoss(LossTerm):
    """Each estimator's absolute error, and that of its own guess at how large this will be."""

    def __call__(self, forward: ForwardPass, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        assert forward.waypoints is not None
        estimates, target, is_known = forward.waypoints
        errors = (estimates.poses - target).abs()
        # Logarithms make the error of this guess a ratio, whatever the size of the error itself.
        calibration = (estimates.log_errors - (errors.detach() + _SMALLEST_ERROR).log()).abs()
        loss = (errors * is_known).sum(dim=0).mean()
        total = loss + _CALIBRATION_WEIGHT * (calibration * is_known).sum(dim=0).mean()
        return self.config.waypoint_loss_weight * total, {"waypoint_loss": loss}


class OutlineLoss(LossTerm):
    """The error of the states that the rest of the episode passes through, as predicted from the cameras alone."""

    def __call__(self, forward: ForwardPass, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        assert self.model.outline_head is not None
        outline = batch.targets["outline"]
        errors = (self.model.outline_head(forward.cameras) - outline.nan_to_num()).abs()
        loss = (errors * outline.isfinite()).mean()
        return self.config.outline_loss_weight * loss, {"outline_loss": loss}


class StageLoss(LossTerm):
    """The cross-entropy of the task's stage, at every step of the history. This dense signal teaches counting."""

    def __call__(self, forward: ForwardPass, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        assert forward.past is not None
        progress = batch.targets["progress"][..., None]
        gaps = (N_STAGES - 1) * (progress - stage_centres(progress.device)).abs()
        # Shared between the two nearest stages, and all 0 where the progress is unknown.
        targets = (1 - gaps).clamp(min=0).nan_to_num()
        loss = -(targets * forward.past.stage_logits.log_softmax(dim=-1)).sum(dim=-1).mean()
        return _STAGE_WEIGHT * loss, {"stage_loss": loss}


def loss_terms(model: VQBeT) -> list[LossTerm]:
    terms = [CodeLoss(model), OffsetLoss(model)]
    if model.waypoints:
        terms.append(WaypointLoss(model))
    if model.outline_head:
        terms.append(OutlineLoss(model))
    if model.history:
        terms.append(StageLoss(model))
    return terms
