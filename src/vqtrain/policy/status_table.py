"""What a policy remembers of its demonstrations, to tell how far it has got and whether it has been here before."""

import torch
from torch import Tensor, nn

NEIGHBOURS = 5
_SURROUNDINGS = 16


class StatusTable(nn.Module):
    """Observations' descriptions (M, D), each with its episode's progress. It is filled once training has ended."""

    keys: Tensor
    progress: Tensor
    spacings: Tensor  # how far each lies from other episodes' nearest
    tasks: Tensor
    origin: Tensor
    metric: Tensor  # (D, D): makes the usual differences between neighbours alike in every direction
    threshold: Tensor  # the distance, in spacings, beyond which an observation is strange
    longest_stall: Tensor  # in ticks

    def __init__(self, n_timesteps: int, width: int) -> None:
        super().__init__()
        shapes = {
            "keys": (n_timesteps, width),
            "progress": (n_timesteps,),
            "spacings": (n_timesteps,),
            "tasks": (n_timesteps,),
            "origin": (width,),
        }
        for name, shape in (shapes | {"metric": (width, width), "threshold": (), "longest_stall": ()}).items():
            self.register_buffer(name, torch.ones(shape))

    def distances(self, described: Tensor, task: Tensor | None) -> Tensor:
        """(B, D) to (B, M). Another task's rows are far."""
        queries = (described - self.origin) @ self.metric
        squares = queries.square().sum(dim=1, keepdim=True) - 2 * queries @ self.keys.T + self.keys.square().sum(dim=1)
        if task is not None:
            is_own = self.tasks == task[:, None]
            squares = squares + 1e4 * (~is_own & is_own.any(dim=1, keepdim=True))
        return squares.clamp(min=0).sqrt()

    def recall(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        """The progress and the strangeness (B,)."""
        nearest, places = distances.topk(min(_SURROUNDINGS, len(self.keys)), dim=1, largest=False)
        # Episodes begin much alike, so there a small oddity counts for more than in mid-grasp.
        novelty = nearest[:, :NEIGHBOURS].mean(dim=1) / self.spacings[places].mean(dim=1)
        return self.progress[places[:, :NEIGHBOURS]].mean(dim=1), novelty / self.threshold

    def overestimate_near(self, end: float) -> float:
        """By how much it overestimates, one time in ten, the progress of its own rows that it puts beyond `end`."""
        keys = self.keys.cpu()
        progress = self.progress.cpu()
        distances = torch.cdist(keys, keys).fill_diagonal_(torch.inf)
        recalled = progress[distances.topk(min(NEIGHBOURS, len(keys)), largest=False).indices].mean(dim=1)
        errors = (recalled - progress)[recalled > end]
        return float(errors.quantile(0.9)) if len(errors) else 0.0

    def forward(self, described: Tensor, task: Tensor | None, remembered: Tensor | None) -> tuple[Tensor, Tensor]:
        """`remembered` (B,) is the progress that a history shows. It tells places apart that look alike."""
        distances = self.distances(described, task)
        progress, novelty = self.recall(distances)
        if remembered is None:
            return progress, novelty
        # An empty history says "at the start", which only the scene can confirm.
        places = distances.topk(min(_SURROUNDINGS, len(self.keys)), dim=1, largest=False).indices
        return torch.maximum(remembered, self.progress[places].amin(dim=1)), novelty
