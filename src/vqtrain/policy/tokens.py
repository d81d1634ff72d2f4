"""How observations are laid out as tokens, and at which tokens the predictions are read."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqtrain.config.policy import PolicyConfig
from vqtrain.errors import UsageError
from vqtrain.policy.encoder import Encoder

# A task's gains start at zero. This sets how fast they grow relative to the other weights.
# They must select an object before the network has memorized the episodes.
_GAIN_FACTOR = 15.0


class TokenLayout(nn.Module):
    """The observed steps' tokens, oldest first, then a learned query for each chunk that starts later.

    The context is what the policy has computed for the newest step: its memory and its waypoint, each as (B, D).
    """

    query_positions: Tensor

    def __init__(self, config: PolicyConfig, tokens_per_step: int, n_context_tokens: int) -> None:
        super().__init__()
        n_observed = config.n_obs_steps * tokens_per_step + n_context_tokens
        self.n_later = config.n_action_pred_token - 1
        if n_observed + self.n_later > config.gpt_block_size:
            raise UsageError(
                f"These settings make {n_observed + self.n_later} tokens, more than the transformer takes. "
                f"Pass --policy.gpt_block_size={n_observed + self.n_later}."
            )
        earlier_ends = [step * tokens_per_step - 1 for step in range(1, config.n_obs_steps)]
        ends = [*earlier_ends, *range(n_observed - 1, n_observed + self.n_later)]
        self.register_buffer("query_positions", torch.tensor(ends[config.query_steps.start :]), persistent=False)
        self.query = nn.Parameter(torch.randn(config.gpt_input_dim))

    def observed(self, state: Tensor, cameras: list[Tensor], context: Sequence[Tensor]) -> Tensor:
        """The scaled state (B, N, S), each camera's features (B, F, D) and the context, to tokens (B, T, D)."""
        raise NotImplementedError

    def forward(self, state: Tensor, cameras: list[Tensor], context: Sequence[Tensor] = ()) -> Tensor:
        later = self.query.expand(state.shape[0], self.n_later, -1)
        return torch.cat([self.observed(state, cameras, context), later], dim=1)


class TokenPerInput(TokenLayout):
    """The paper's layout. Each step has each camera's tokens, one for the state, and a query.

    The context tokens come just before the last query, so that no earlier query sees them.
    """

    def __init__(self, config: PolicyConfig, state_width: int, encoders: list[Encoder], n_context: int) -> None:
        n_camera_tokens = sum(encoder.n_tokens for encoder in encoders)
        super().__init__(config, n_camera_tokens + bool(state_width) + 1, n_context)
        self.tokens_by_camera = [encoder.n_tokens for encoder in encoders]
        self.cameras = nn.ModuleList(
            nn.Linear(encoder.width // encoder.n_tokens, config.gpt_input_dim) for encoder in encoders
        )
        self.state = nn.Linear(state_width, config.gpt_input_dim) if state_width else None

    def observed(self, state: Tensor, cameras: list[Tensor], context: Sequence[Tensor]) -> Tensor:
        by_input = [
            project(part)
            for project, features, n_tokens in zip(self.cameras, cameras, self.tokens_by_camera, strict=True)
            for part in features.chunk(n_tokens, dim=-1)
        ]
        if self.state is not None:
            by_input.append(self.state(state))
        by_input.append(self.query.expand(state.shape[0], state.shape[1], -1))
        tokens = torch.stack(by_input, dim=2).flatten(1, 2)
        return torch.cat([tokens[:, :-1], *(part[:, None] for part in context), tokens[:, -1:]], dim=1)


class TokenPerStep(TokenLayout):
    """One token for all the inputs of a step, plus the context. Only the newest step has images, and is the query."""

    def __init__(self, config: PolicyConfig, state_width: int, encoders: list[Encoder], n_context: int) -> None:
        super().__init__(config, tokens_per_step=1, n_context_tokens=0)
        self.projection = nn.Linear(state_width + sum(encoder.width for encoder in encoders), config.gpt_input_dim)

    def observed(self, state: Tensor, cameras: list[Tensor], context: Sequence[Tensor]) -> Tensor:
        padded = [F.pad(features, (0, 0, state.shape[1] - 1, 0)) for features in cameras]
        tokens: Tensor = self.projection(torch.cat([state, *padded], dim=-1))
        for part in context:
            tokens = tokens + part[:, None]
        return tokens


LAYOUTS = {"per_input": TokenPerInput, "per_step": TokenPerStep}


class TaskInput(nn.Module):
    """For each task, a vector that is added to every token, and a gain on each state column.

    The gains let a task select the position of the object that it names. The first row of each stands for no task.
    """

    def __init__(self, config: PolicyConfig, n_tasks: int, state_width: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.zeros(1 + n_tasks, config.gpt_input_dim))
        self.state_gains = nn.Parameter(torch.zeros(1 + n_tasks, state_width))

    def forward(self, task: Tensor) -> tuple[Tensor, Tensor]:
        """Tasks (B,) to their vectors (B, D) and gains (B, 1, D)."""
        chosen = one_hot_tasks(task, self.vectors)
        return chosen @ self.vectors, 1 + _GAIN_FACTOR * (chosen @ self.state_gains)[:, None]


def one_hot_tasks(task: Tensor, vectors: Tensor) -> Tensor:
    """Tasks (B,) as one-hot rows to multiply `vectors` by. A lookup's gradient would not be deterministic."""
    known = task * (task < len(vectors))
    return (known[:, None] == torch.arange(len(vectors), device=task.device)).to(vectors.dtype)
