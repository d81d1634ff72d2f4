"""The loss of each phase. The transformer's is a weighted sum of the terms in `loss_terms.py`.

Neither has side effects: they count no steps and change no codebook.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from vqtrain.learning import settings
from vqtrain.learning.batch import Batch
from vqtrain.learning.loss_terms import ForwardPass, LossTerm, WaypointPass
from vqtrain.learning.method import loss_weights
from vqtrain.policy.encoder import Draws
from vqtrain.policy.heads import drawn_codes, given_codes
from vqtrain.policy.history import Summary
from vqtrain.policy.model import VQBeT
from vqtrain.policy.precision import in_float32


class Losses(NamedTuple):
    loss: Tensor
    means: dict[str, Tensor]  # to log: each term unweighted
    totals: dict[str, Tensor]  # to add up over micro-batches and ranks


class TokenizerLoss(nn.Module):
    """Phase 1: the VQ-VAE's reconstruction and commitment losses."""

    def __init__(self, model: VQBeT) -> None:
        super().__init__()
        self.targets = model.targets
        self.tokenizer = model.tokenizer

    def forward(self, batch: Batch) -> Losses:
        chunks = self.targets(batch.actions, batch.observation.state)
        reconstructed, quantized = self.tokenizer(chunks)
        errors = (reconstructed - chunks).abs()
        reconstruction = errors.mean()
        means = {
            "reconstruction_loss": reconstruction.detach(),
            "commitment_loss": quantized.commitment.detach(),
            "reconstruction_error": (errors.detach() * self.targets.scaler.spread).mean(),
        }
        loss = reconstruction + settings.COMMITMENT_WEIGHT * quantized.commitment
        return Losses(loss, means, {"counts": quantized.counts, "sums": quantized.sums})


class TransformerLoss(nn.Module):
    """Phase 2: one forward pass, which applies the noise in `batch.draws`, and then every loss term on its outputs."""

    def __init__(self, model: VQBeT) -> None:
        super().__init__()
        self.model = model
        self.weights = loss_weights(model)

    def forward(self, batch: Batch) -> Losses:
        outputs = self._forward_pass(batch)
        weighted = []
        means = {}
        for name, weight in self.weights.items():
            term = cast(LossTerm, self.model.loss_terms[name])
            loss = term(outputs, batch)
            weighted.append(weight * loss)
            means[f"{name}_loss"] = loss.detach()
            with torch.no_grad():
                means.update(term.metrics(outputs, batch))
        return Losses(sum(weighted[1:], weighted[0]), means, {})

    def _cameras(self, batch: Batch) -> list[Tensor]:
        observation = batch.observation
        features = []
        for index, encoder in enumerate(self.model.encoders):
            draws = Draws(**{name: batch.draws[name][:, index] for name in Draws._fields if name in batch.draws})
            encoded = (
                batch.cached_features[index] if batch.cached_features else encoder(observation.images[index], draws)
            )
            features.append(encoder.features(encoded, observation.task, draws).float())
        return features

    def _waypoints(self, batch: Batch, cameras: list[Tensor], past: Summary | None) -> WaypointPass:
        model = self.model
        observation = batch.observation
        assert model.waypoints is not None
        noises = batch.draws.get("state_noise", 0.0), batch.draws.get("joint_blur", 0.0)
        estimates = model.estimate_waypoint(observation.state, cameras, observation.task, past, noises)
        is_known = batch.targets["waypoint"][:, 0, :1].isfinite()
        recorded = model.waypoints.joints(model.state(batch.targets["waypoint"].nan_to_num()))
        return WaypointPass(estimates, torch.where(is_known, recorded, estimates.combined().detach()), is_known)

    def _forward_pass(self, batch: Batch) -> ForwardPass:
        model = self.model
        config = self.model.config
        true_state = batch.observation.state
        state = true_state + batch.draws.get("state_noise", 0)
        with torch.no_grad(), in_float32(state):
            # Measured from the perturbed state, a relative target leads back to the demonstration.
            true_chunks = model.targets(batch.actions, state if config.state_push else true_state)
            true_codes = model.tokenizer.encode(true_chunks)
        cameras = self._cameras(batch)
        with in_float32(state):
            past = model.summarize(batch.observation.history)
            waypoints = self._waypoints(batch, cameras, past) if model.waypoints else None
            visible = [features * batch.draws.get("sees_cameras", 1) for features in cameras]
            tokens = model.embed(state, visible, batch.observation.task, past, waypoints.target if waypoints else None)
        if "code_noise" in batch.draws:
            choose = drawn_codes(batch.draws["code_noise"], config.bet_softmax_temperature)
        else:
            choose = given_codes(true_codes)
        heads = model.predict(tokens, model.tokens.query_positions, choose)
        is_masked = batch.is_padding[:, model.targets.chunk_steps] & config.mask_padding
        is_counted = (~is_masked).float()
        return ForwardPass(
            cameras, past, waypoints, heads.hidden, heads.logits, true_codes, heads.chunks, true_chunks, is_counted
        )
