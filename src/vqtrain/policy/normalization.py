"""Converts between the dataset's units and the network's normalized units."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqtrain.config.features import Features
from vqtrain.config.policy import PolicyConfig, Scaling
from vqtrain.errors import UsageError

# A joint that barely moved in the data has a tiny spread, so a small move on the robot would be a huge input.
_INPUT_LIMIT = 10.0


def is_constant(low: Tensor, high: Tensor) -> Tensor:
    """Whether a column's range is no more than rounding error."""
    return high - low <= 1e-6 * torch.maximum(low.abs(), high.abs()).clamp(min=1)


class Scaler(nn.Module):
    """Normalizes each column. A constant column is ignored as an input, and `undo` restores its value."""

    origin: Tensor
    spread: Tensor

    def __init__(self, width: int, scaling: Scaling) -> None:
        super().__init__()
        self.scaling = scaling
        self.origin_maps_to = -1.0 if scaling == "MIN_MAX" else 0.0
        self.register_buffer("origin", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def fit(self, values: Tensor) -> None:
        """Take the statistics of `values` (..., width)."""
        if self.scaling == "IDENTITY" or not values.numel():
            return
        values = values.flatten(0, -2)
        low, high = values.aminmax(dim=0)
        # NumPy sums in one order, whatever the number of threads.
        mean = torch.from_numpy(values.numpy().mean(axis=0, dtype="float64"))
        deviation = torch.from_numpy(values.numpy().std(axis=0, dtype="float64"))
        origin, spread = (low, (high - low) / 2) if self.scaling == "MIN_MAX" else (mean, deviation)
        self.origin.copy_(origin)
        self.spread.copy_(spread.masked_fill(is_constant(low, high), 0))

    def respread(self, spreads: dict[int, float]) -> None:
        """Give these columns another spread, and keep their centre."""
        if self.scaling == "IDENTITY":
            return
        for column, spread in spreads.items():
            if self.spread[column]:
                self.origin[column] += self.origin_maps_to * (spread - self.spread[column])
                self.spread[column] = spread

    def forward(self, values: Tensor) -> Tensor:
        return torch.where(self.spread > 0, (values - self.origin) / self.spread, 0.0) + self.origin_maps_to

    def undo(self, values: Tensor) -> Tensor:
        return (values - self.origin_maps_to) * self.spread + self.origin


class StateInput(nn.Module):
    """The joined state, then the differences that `relative_states` asks for, then its movement, all scaled."""

    columns: Tensor
    references: Tensor

    def __init__(self, config: PolicyConfig, features: Features) -> None:
        super().__init__()
        columns: list[int] = []
        references: list[int] = []
        for key, reference_key in config.relative_states.items():
            points = features.state_columns(key)
            origin = features.state_columns(reference_key)
            if len(points) % len(origin):
                raise UsageError(
                    f"--policy.relative_states: the width of {key} ({len(points)}) must be a multiple of "
                    f"that of {reference_key} ({len(origin)})."
                )
            columns += points
            references += list(origin) * (len(points) // len(origin))
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.long), persistent=False)
        self.register_buffer("references", torch.tensor(references, dtype=torch.long), persistent=False)
        n_columns = len(features.state_names)
        self.scaler = Scaler(n_columns + len(columns), config.normalization_mapping.STATE)
        self.has_differences = bool(columns)
        # Scaled separately, because one step's movement is tiny compared with a joint's range.
        self.movement_scaler = Scaler(n_columns, "MEAN_STD") if config.state_movement else None
        self.width = n_columns + len(columns)
        if config.state_movement:
            self.width += n_columns

    def fit(self, states: Tensor, windows: Tensor) -> None:
        """Take the statistics of `states` (timesteps, S), and of the movement in `windows` (B, N, S)."""
        self.scaler.fit(self.with_differences(states))
        if self.movement_scaler:
            self.movement_scaler.fit(windows.diff(dim=1))
            # A still joint's rounding error would count as movement.
            self.movement_scaler.spread.masked_fill_(is_constant(*states.aminmax(dim=0)), 0)

    def with_differences(self, state: Tensor) -> Tensor:
        if not self.has_differences:
            return state
        return torch.cat([state, state[..., self.columns] - state[..., self.references]], dim=-1)

    def scaled(self, state: Tensor) -> Tensor:
        """With any differences, and without the movement."""
        scaled: Tensor = self.scaler(self.with_differences(state))
        return scaled if self.scaler.scaling == "IDENTITY" else scaled.clamp(-_INPUT_LIMIT, _INPUT_LIMIT)

    def forward(self, state: Tensor) -> Tensor:
        """(B, N, S) to (B, N, width). The oldest step counts as at rest."""
        scaled = self.scaled(state)
        if self.movement_scaler is None:
            return scaled
        movement = self.movement_scaler(state - torch.cat([state[:, :1], state[:, :-1]], dim=1))
        return torch.cat([scaled, movement.clamp(-_INPUT_LIMIT, _INPUT_LIMIT)], dim=-1)


class ActionTargets(nn.Module):
    """Turns a sample's window of actions into each query's target chunk, and a predicted chunk back."""

    chunk_steps: Tensor
    anchor_steps: Tensor
    anchor_columns: Tensor
    anchor_scales: Tensor
    anchor_offsets: Tensor
    is_summed: Tensor
    lowest: Tensor
    highest: Tensor

    def __init__(self, config: PolicyConfig, features: Features) -> None:
        super().__init__()
        starts = torch.tensor(list(config.query_steps))
        pairs = list(zip(features.anchors, features.space.joints, strict=True))
        derived = {
            "chunk_steps": starts[:, None] + torch.arange(config.action_chunk_size),
            "anchor_steps": starts.clamp(max=config.n_obs_steps - 1),
            "anchor_columns": torch.tensor([column or 0 for column in features.anchors]),
            "anchor_scales": torch.tensor([0.0 if column is None else joint.scale for column, joint in pairs]),
            "is_summed": torch.tensor([column in features.summed_actions for column in range(len(pairs))]),
            "anchor_offsets": torch.tensor([0.0 if column is None else joint.offset for column, joint in pairs]),
        }
        for name, value in derived.items():
            self.register_buffer(name, value, persistent=False)
        width = len(features.anchors)
        self.any_relative = any(column is not None for column in features.anchors)
        self.any_summed = bool(features.summed_actions)
        self.scaler = Scaler(width, config.normalization_mapping.ACTION)
        # The range of the training actions, in the dataset's units.
        self.register_buffer("lowest", torch.full((width,), -torch.inf))
        self.register_buffer("highest", torch.full((width,), torch.inf))

    def _anchor(self, state: Tensor) -> Tensor | float:
        """(..., S) to (..., 1, A): what each action column is measured from."""
        if not self.any_relative:
            return 0.0
        return (self.anchor_scales * state[..., self.anchor_columns] + self.anchor_offsets).unsqueeze(-2)

    def _encoded(self, chunks: Tensor, state: Tensor) -> Tensor:
        """Sums tapped velocities. Most are zero, so a loss on each one would teach the policy to stand still."""
        if self.any_summed:
            chunks = torch.where(self.is_summed, chunks.cumsum(dim=-2), chunks)
        return chunks - self._anchor(state)

    def unscaled(self, actions: Tensor, state: Tensor) -> Tensor:
        return self._encoded(actions[:, self.chunk_steps], state[:, self.anchor_steps])

    def forward(self, actions: Tensor, state: Tensor) -> Tensor:
        """Actions (B, L, A) and the state (B, N, S) to target chunks (B, Q, C, A)."""
        chunks: Tensor = self.scaler(self.unscaled(actions, state))
        return chunks

    def from_actions(self, chunk: Tensor, state: Tensor) -> Tensor:
        """The inverse of `to_actions`."""
        scaled: Tensor = self.scaler(self._encoded(chunk, state))
        return scaled

    def to_actions(self, chunk: Tensor, state: Tensor) -> Tensor:
        """A chunk (B, C, A) predicted at `state` (B, S), in the dataset's units."""
        chunk = self.scaler.undo(chunk) + self._anchor(state)
        if self.any_summed:
            chunk = torch.where(self.is_summed, chunk - F.pad(chunk[..., :-1, :], (0, 0, 1, 0)), chunk)
        return chunk
