"""Whether force and touch help to predict the demonstrations, judged on episodes that the predictor has not seen."""

import numpy as np
import torch
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.runtime.column_stats import ColumnStats

_HORIZON_SECONDS = 0.5
_MOST_TIMESTEPS = 3000
_NEIGHBOURS = 8
LEAST_GAIN = 0.05


def _with_unit_spread(values: NDArray[np.float32]) -> torch.Tensor:
    """All columns share one scale, so that one which holds only noise stays small."""
    return torch.from_numpy(values / (np.sqrt(values.var(axis=0).sum()) + 1e-12))


def gain_from_forces(dataset: Dataset, n_other_columns: int) -> float:
    """By what share the state's later columns lower the error of a nearest-neighbour prediction of the next moves."""
    timesteps = np.flatnonzero(dataset.is_imitated)
    timesteps = timesteps[:: len(timesteps) // _MOST_TIMESTEPS + 1]
    later = np.minimum(timesteps + round(_HORIZON_SECONDS * dataset.fps), dataset.stretch_bounds(timesteps)[1])
    changes = dataset.actions[later] - dataset.space.mask("position") * dataset.actions[timesteps]
    moves = torch.from_numpy(changes / ColumnStats(changes).scales(floor=0.25))
    state = dataset.present_state[timesteps]
    usual = state[:, :n_other_columns]
    others = _with_unit_spread(usual / ColumnStats(usual).scales(floor=0.25))
    forces = _with_unit_spread(state[:, n_other_columns:])
    episodes = torch.from_numpy(dataset.episode_indices(timesteps))

    def error(inputs: torch.Tensor) -> float:
        inputs = inputs - inputs.mean(dim=0)
        distances = torch.cdist(inputs, inputs).masked_fill(episodes[:, None] == episodes, torch.inf)
        nearest = distances.topk(min(_NEIGHBOURS, len(inputs)), largest=False).indices
        return float((moves[nearest].mean(dim=1) - moves).square().mean())

    return 1 - error(torch.cat([others, forces], dim=1)) / max(error(others), 1e-12)
