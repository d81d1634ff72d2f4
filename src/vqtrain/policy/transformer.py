"""A GPT-2 style causal transformer over continuous tokens."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vqtrain.config.policy import PolicyConfig
from vqtrain.policy.precision import in_float32


def initialized_linear(n_in: int, n_out: int, std: float = 0.02, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(n_in, n_out, bias=bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        width = config.gpt_hidden_dim
        self.n_heads = config.gpt_n_head
        self.dropout = nn.Dropout(config.dropout)
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = initialized_linear(width, 3 * width)
        self.attention_output = initialized_linear(width, width, std=0.02 / math.sqrt(2 * config.gpt_n_layer))
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_input = initialized_linear(width, 4 * width)
        self.mlp_output = initialized_linear(4 * width, width)

    def _attend(self, normed: Tensor, wanted: Tensor | None) -> Tensor:
        dropout = self.dropout.p if self.training else 0.0
        if normed.shape[1] == 1 and not dropout:
            # A single token attends only to itself, so it needs its value but no query or key.
            values = slice(2 * normed.shape[2], None)
            return F.linear(normed, self.qkv.weight[values], self.qkv.bias[values])
        qkv = rearrange(self.qkv(normed), "b t (qkv h d) -> qkv b h t d", qkv=3, h=self.n_heads)
        # MPS attends wrongly to strided keys and values (pytorch/pytorch#181133).
        q, k, v = qkv.contiguous() if normed.is_mps else qkv
        visible = None
        if wanted is not None:
            visible = torch.arange(normed.shape[1], device=normed.device) <= wanted[:, None]
            q = q.index_select(2, wanted)
        attended = F.scaled_dot_product_attention(q, k, v, visible, dropout_p=dropout, is_causal=visible is None)
        return rearrange(attended, "b h t d -> b t (h d)")

    def forward(self, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        """(B, T, D) to the same, or to the outputs at the `wanted` positions alone."""
        wanted = None if x.shape[1] == 1 else wanted
        attended = self._attend(self.attention_norm(x), wanted)
        x = (x if wanted is None else x.index_select(1, wanted)) + self.dropout(self.attention_output(attended))
        output: Tensor = x + self.dropout(self.mlp_output(F.gelu(self.mlp_input(self.mlp_norm(x)))))
        return output


class Transformer(nn.Module):
    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.input = initialized_linear(config.gpt_input_dim, config.gpt_hidden_dim)
        self.positions = nn.Parameter(0.02 * torch.randn(config.gpt_block_size, config.gpt_hidden_dim))
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.gpt_n_layer))
        self.norm = nn.LayerNorm(config.gpt_hidden_dim)
        self.output = initialized_linear(config.gpt_hidden_dim, config.gpt_output_dim, bias=False)

    def forward(self, tokens: Tensor, query_positions: Tensor) -> Tensor:
        """Tokens (B, T, D) to the outputs at the queries (B, Q, D)."""
        with in_float32(tokens):
            x = self.dropout(self.input(tokens) + self.positions[: tokens.shape[1]])
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x)
        x = last(x, query_positions)
        with in_float32(x):
            outputs: Tensor = self.output(self.norm(x))
        return outputs
