"""From the transformer's outputs to codes, and to the offsets that correct their decoded chunk."""

from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor, nn

from vqtrain.config.policy import PolicyConfig

Chooser = Callable[[Tensor, int], Tensor]
"""Picks one layer's codes (...), given that layer's logits (..., K) and its index."""


def drawn_codes(noise: Tensor, temperature: float) -> Chooser:
    """Draw from softmax(logits / temperature), by uniform noise (..., G, K). Constant noise takes the likeliest."""
    gumbel = -torch.log(-torch.log(noise.clamp(1e-7, 1 - 1e-7)))
    return lambda logits, layer: (logits + temperature * gumbel[..., layer, :]).argmax(dim=-1)


def given_codes(codes: Tensor) -> Chooser:
    return lambda logits, layer: codes[..., layer]


class CodeHead(nn.Module):
    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.sequential = config.sequentially_select
        self.layers = nn.ModuleList(
            nn.Linear(config.gpt_output_dim + self.sequential * layer * config.vqvae_n_embed, config.vqvae_n_embed)
            for layer in range(config.vqvae_n_layers)
        )

    def forward(self, features: Tensor, choose: Chooser) -> tuple[Tensor, Tensor]:
        """(..., D) to logits (..., G, K) and the chosen codes (..., G)."""
        logits, codes = [], []
        for layer, linear in enumerate(self.layers):
            logits.append(linear(features).float())
            codes.append(choose(logits[-1], layer))
            if self.sequential:
                one_hot = codes[-1][..., None] == torch.arange(logits[-1].shape[-1], device=features.device)
                features = torch.cat([features, one_hot.to(features.dtype)], dim=-1)
        return torch.stack(logits, dim=-2), torch.stack(codes, dim=-1)


class OffsetHead(nn.Module):
    def __init__(self, config: PolicyConfig, action_width: int) -> None:
        super().__init__()
        self.shape = (config.vqvae_n_layers, config.vqvae_n_embed, config.action_chunk_size * action_width)
        self.action_width = action_width
        self.linear = nn.Linear(config.gpt_output_dim, self.shape[0] * self.shape[1] * self.shape[2])

    def forward(self, features: Tensor, codes: Tensor) -> Tensor:
        """(B, Q, D) and codes (B, Q, G) to the sum of those codes' offsets (B, Q, C, A)."""
        offsets: Tensor = self.linear(features).unflatten(-1, self.shape)
        chosen = offsets.gather(3, codes[..., None, None].expand(-1, -1, -1, 1, self.shape[2]))
        return rearrange(chosen.float().sum(dim=2), "b q 1 (c a) -> b q c a", a=self.action_width)
