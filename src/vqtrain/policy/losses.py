"""The loss of each phase. Both only compute: they count no steps and change no codebook."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vqtrain.observation import Observation
from vqtrain.policy.encoder import Draws
from vqtrain.policy.heads import drawn_codes, given_codes
from vqtrain.policy.model import VQBeT
from vqtrain.policy.precision import in_float32

_COMMITMENT_WEIGHT = 5.0


class Batch(NamedTuple):
    """Raw samples, and every random draw but dropout's. A draw that is None is not applied."""

    observation: Observation
    actions: Tensor  # (B, L, A)
    is_padding: Tensor  # (B, L), true outside the episode
    state_noise: Tensor | None = None  # (B, N, S)
    crop_corners: Tensor | None = None  # (B, cameras, 2)
    colour_draws: Tensor | None = None  # (B, cameras, 6), uniform
    keypoint_noise: Tensor | None = None  # (B, cameras, F, D)
    code_noise: Tensor | None = None  # (B, Q, G, K), uniform; without it the true codes are used
    outline: Tensor | None = None  # (B, N_OUTLINE_STEPS, S): how the episode's course differs; NaN if unknown
    views: list[Tensor] | None = None  # per camera, in place of frames, the frozen network's features (B, F, h, w, D)


class Losses(NamedTuple):
    loss: Tensor
    means: dict[str, Tensor]  # to log: each term unweighted
    totals: dict[str, Tensor]  # to add up over micro-batches and ranks


class TokenizerLoss(nn.Module):
    def __init__(self, model: VQBeT) -> None:
        super().__init__()
        self.targets, self.tokenizer = model.targets, model.tokenizer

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
        loss = reconstruction + _COMMITMENT_WEIGHT * quantized.commitment
        return Losses(loss, means, {"counts": quantized.counts, "sums": quantized.sums})


class TransformerLoss(nn.Module):
    def __init__(self, model: VQBeT) -> None:
        super().__init__()
        self.model = model

    def _cameras(self, batch: Batch) -> list[Tensor]:
        seen, features = batch.observation, []
        drawn = batch.crop_corners, batch.colour_draws, batch.keypoint_noise
        for index, encoder in enumerate(self.model.encoders):
            draws = Draws(*(None if values is None else values[:, index] for values in drawn))
            encoded = batch.views[index] if batch.views else encoder(seen.frames[index], draws)
            features.append(encoder.features(encoded, seen.task, draws))
        return features

    def forward(self, batch: Batch) -> Losses:
        model, config, true_state = self.model, self.model.config, batch.observation.state
        state = true_state if batch.state_noise is None else true_state + batch.state_noise
        with torch.no_grad(), in_float32(state):
            # Measured from the pushed state, a relative target leads back to the demonstration.
            targets = model.targets(batch.actions, state if config.state_push else true_state)
            true_codes = model.tokenizer.encode(targets)
        cameras = self._cameras(batch)
        with in_float32(state):
            cameras = [features.float() for features in cameras]
            tokens = model.task_conditioned(model.tokens(model.state(state), cameras), batch.observation)
        if batch.code_noise is None:
            choose = given_codes(true_codes)
        else:
            choose = drawn_codes(batch.code_noise, config.bet_softmax_temperature)
        logits, _, chunks = model.predict(tokens, model.tokens.query_positions, choose)

        log_likelihood = logits.log_softmax(dim=-1).gather(-1, true_codes[..., None]).squeeze(-1)
        focal = -((1 - log_likelihood.exp()) ** 2) * log_likelihood
        errors = (chunks - targets).abs()
        if config.mask_padding:
            # Still means over the whole batch, so that micro-batches and ranks weigh the same.
            real = (~batch.is_padding[:, model.targets.chunk_steps]).float()
            focal, errors = focal * real.mean(dim=-1, keepdim=True), errors * real[..., None]
        code_losses, offset_loss = focal.mean(dim=(0, 1)), errors.mean()

        loss = (
            config.primary_code_loss_weight * code_losses[0]
            + config.secondary_code_loss_weight * code_losses[1:].sum()
            + config.offset_loss_weight * offset_loss
        )
        means = {f"code_loss_{layer + 1}": value for layer, value in enumerate(code_losses.detach())}
        means["offset_loss"] = offset_loss.detach()
        means["code_accuracy"] = (logits[:, :, 0].argmax(dim=-1) == true_codes[..., 0]).float().mean()
        if model.outline_head and batch.outline is not None:
            misses = (model.outline_head(cameras) - batch.outline.nan_to_num()).abs()
            outline_loss = (misses * batch.outline.isfinite()).mean()
            loss, means["outline_loss"] = loss + config.outline_loss_weight * outline_loss, outline_loss.detach()
        return Losses(loss, means, {})
