"""From the transformer's outputs to codes, and to the offsets that correct their decoded chunk."""

from collections.abc import Callable
from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor, nn

from vqtrain.config.policy import PolicyConfig
from vqtrain.registry import Registry

_MAX_KNOTS = 9
_PER_CODE_SHARE = 0.2

Chooser = Callable[[Tensor, int], Tensor]
"""Picks one layer's codes (...), given that layer's logits (..., K) and its index."""


def drawn_codes(noise: Tensor, temperature: float) -> Chooser:
    """Sample from softmax(logits / temperature), using uniform noise (..., G, K). Constant noise gives the argmax."""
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
        logits = []
        codes = []
        for layer, linear in enumerate(self.layers):
            logits.append(linear(features).float())
            codes.append(choose(logits[-1], layer))
            if self.sequential:
                one_hot = codes[-1][..., None] == torch.arange(logits[-1].shape[-1], device=features.device)
                features = torch.cat([features, one_hot.to(features.dtype)], dim=-1)
        return torch.stack(logits, dim=-2), torch.stack(codes, dim=-1)


class ActionHead(nn.Module):
    """Refines the chunk that the codes decode to. Chunks are scaled to about -1 to 1."""

    def __init__(self, config: PolicyConfig, action_width: int) -> None:
        super().__init__()

    def forward(self, hidden: Tensor, codes: Tensor, decoded: Tensor) -> Tensor:
        """The transformer's outputs (B, Q, D), the codes (B, Q, G) and their chunks (B, Q, C, A), to offsets."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")


ACTION_HEADS = Registry(ActionHead, "action head", "policy.action_head")
register_action_head = ACTION_HEADS.register


@register_action_head("offsets")
class OffsetHead(ActionHead):
    """The paper's head. Each code has offsets of its own, and those of the chosen codes are added up."""

    def __init__(self, config: PolicyConfig, action_width: int) -> None:
        super().__init__(config, action_width)
        self.shape = (config.vqvae_n_layers, config.vqvae_n_embed, config.action_chunk_size * action_width)
        self.action_width = action_width
        self.linear = nn.Linear(config.gpt_output_dim, self.shape[0] * self.shape[1] * self.shape[2])

    def forward(self, hidden: Tensor, codes: Tensor, decoded: Tensor) -> Tensor:
        offsets: Tensor = self.linear(hidden).unflatten(-1, self.shape)
        chosen = offsets.gather(3, codes[..., None, None].expand(-1, -1, -1, 1, self.shape[2]))
        return rearrange(chosen.float().sum(dim=2), "b q 1 (c a) -> b q c a", a=self.action_width)


@register_action_head("smooth_offsets")
class SmoothOffsetHead(ActionHead):
    """Offsets at a few knots, linearly interpolated. The codes share most of them, so rare codes get good ones too."""

    curves: Tensor

    def __init__(self, config: PolicyConfig, action_width: int) -> None:
        super().__init__(config, action_width)
        n_knots = min(_MAX_KNOTS, config.action_chunk_size)
        self.shared = nn.Linear(config.gpt_output_dim, n_knots * action_width)
        self.own = OffsetHead(replace(config, action_chunk_size=n_knots), action_width)  # each code's own offsets
        distances = torch.linspace(0, n_knots - 1, config.action_chunk_size)[:, None] - torch.arange(n_knots)
        self.register_buffer("curves", (1 - distances.abs()).clamp(min=0), persistent=False)

    def forward(self, hidden: Tensor, codes: Tensor, decoded: Tensor) -> Tensor:
        per_code: Tensor = self.own(hidden, codes, decoded)
        offsets: Tensor = self.curves @ (self.shared(hidden).reshape_as(per_code) + _PER_CODE_SHARE * per_code)
        return offsets


def action_head_for(config: PolicyConfig, action_width: int) -> ActionHead:
    built_in = "smooth_offsets" if config.smooth_offsets else "offsets"
    return ACTION_HEADS[config.action_head or built_in](config, action_width)
