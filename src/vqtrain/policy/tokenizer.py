"""The action tokenizer: a residual VQ-VAE over chunks of actions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vqtrain.config.policy import PolicyConfig

_DECAY = 0.8
_SMOOTHING = 1e-5
# A code is unused when its running count is below this share of the layer's mean.
_UNUSED_BELOW = 0.02


class Quantized(NamedTuple):
    vectors: Tensor  # (B, D), passing the gradient straight through
    commitment: Tensor  # scalar
    counts: Tensor  # (G, K)
    sums: Tensor  # (G, K, D)


def _nearest(inputs: Tensor, codebook: Tensor) -> Tensor:
    if not inputs.is_cpu:
        # Differences, not a matrix product, which a GPU would round to TF32.
        return torch.cdist(inputs, codebook, compute_mode="donot_use_mm_for_euclid_dist").argmin(dim=-1)
    # The squared distances, without the inputs' squared norms, which do not change the argmin.
    with torch.autocast("cpu", enabled=False):
        return torch.addmm(codebook.square().sum(dim=-1), inputs, codebook.T, alpha=-2).argmin(dim=-1)


class ResidualQuantizer(nn.Module):
    """G codebooks, each quantizing what the earlier ones left over, in float32.

    `forward` only reports counts and sums. The trainer adds them over ranks and calls `update`.
    """

    codebooks: Tensor
    running_counts: Tensor
    running_sums: Tensor

    def __init__(self, n_layers: int, n_codes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("codebooks", torch.zeros(n_layers, n_codes, width))
        self.register_buffer("running_counts", torch.zeros(n_layers, n_codes))
        self.register_buffer("running_sums", torch.zeros(n_layers, n_codes, width))

    def encode(self, latents: Tensor) -> Tensor:
        """(B, D) to codes (B, G)."""
        residual = latents.detach().float()
        codes = []
        for codebook in self.codebooks:
            codes.append(_nearest(residual, codebook))
            residual = residual - codebook.index_select(0, codes[-1])
        return torch.stack(codes, dim=-1)

    def lookup(self, codes: Tensor) -> Tensor:
        """Codes (..., G) to their vectors (..., G, D)."""
        return self.codebooks[torch.arange(len(self.codebooks), device=codes.device), codes]

    def forward(self, latents: Tensor) -> Quantized:
        latents = latents.float()
        so_far: Tensor | None = None
        errors = []
        counts = []
        sums = []
        for codebook in self.codebooks:
            residual = latents.detach() if so_far is None else latents.detach() - so_far
            codes = _nearest(residual, codebook)
            counts.append(torch.zeros_like(codebook[:, 0]).index_add_(0, codes, torch.ones_like(residual[:, 0])))
            sums.append(torch.zeros_like(codebook).index_add_(0, codes, residual))
            picked = codebook.index_select(0, codes)
            so_far = picked if so_far is None else picked.add_(so_far)
            errors.append(F.mse_loss(latents, so_far))
        assert so_far is not None
        return Quantized(
            # Each layer passes the whole gradient through.
            vectors=so_far.add(latents - latents.detach(), alpha=len(self.codebooks)),
            commitment=torch.stack(errors).sum(),
            counts=torch.stack(counts),
            sums=torch.stack(sums),
        )

    def update(self, counts: Tensor, sums: Tensor) -> None:
        self.running_counts.lerp_(counts, 1 - _DECAY)
        self.running_sums.lerp_(sums, 1 - _DECAY)
        total = self.running_counts.sum(dim=-1, keepdim=True)
        smoothed = (self.running_counts + _SMOOTHING) / (total + counts.shape[-1] * _SMOOTHING) * total
        self.codebooks.copy_(self.running_sums / smoothed[..., None])

    def in_use(self) -> Tensor:
        """(G, K), false for the codes that recent batches have almost never used."""
        return self.running_counts > _UNUSED_BELOW * self.running_counts.mean(dim=-1, keepdim=True)

    def revive(self, candidates: Tensor) -> None:
        """Move each unused code to the residual of its candidate latent (G, K, D). At first, all are unused."""
        for layer, in_use in enumerate(self.in_use()):
            residual = candidates[layer].float()
            for codebook in self.codebooks[:layer]:
                residual = residual - codebook[_nearest(residual, codebook)]
            vectors = self.codebooks[layer]
            counts = self.running_counts[layer]
            sums = self.running_sums[layer]
            vectors.copy_(torch.where(in_use[:, None], vectors, residual))
            counts.copy_(torch.where(in_use, counts, 1.0))
            sums.copy_(torch.where(in_use[:, None], sums, residual))


def _mlp(n_inputs: int, hidden: int, n_outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(n_inputs, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, n_outputs),
    )


class Tokenizer(nn.Module):
    def __init__(self, config: PolicyConfig, action_width: int) -> None:
        super().__init__()
        self.chunk_shape = (config.action_chunk_size, action_width)
        flat = config.action_chunk_size * action_width
        self.encoder = _mlp(flat, config.vqvae_enc_hidden_dim, config.vqvae_embedding_dim)
        self.quantizer = ResidualQuantizer(config.vqvae_n_layers, config.vqvae_n_embed, config.vqvae_embedding_dim)
        self.decoder = _mlp(config.vqvae_embedding_dim, config.vqvae_enc_hidden_dim, flat)

    def latents(self, chunks: Tensor) -> Tensor:
        """(..., C, A) to (..., D)."""
        latents: Tensor = self.encoder(rearrange(chunks, "... c a -> ... (c a)"))
        return latents

    def encode(self, chunks: Tensor) -> Tensor:
        """(..., C, A) to codes (..., G)."""
        return self.quantizer.encode(self.latents(chunks).flatten(0, -2)).reshape(*chunks.shape[:-2], -1)

    def decode(self, codes: Tensor) -> Tensor:
        """Codes (..., G) to (..., C, A)."""
        flat: Tensor = self.decoder(self.quantizer.lookup(codes).sum(dim=-2))
        return flat.reshape(*codes.shape[:-1], *self.chunk_shape)

    def forward(self, chunks: Tensor) -> tuple[Tensor, Quantized]:
        """Reconstruct chunks (..., C, A)."""
        quantized = self.quantizer(self.latents(chunks).flatten(0, -2))
        return self.decoder(quantized.vectors).reshape_as(chunks), quantized
