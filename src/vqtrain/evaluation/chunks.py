"""A dataset's chunks of actions, as a policy's tokenizer takes them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.config import layers
from vqtrain.config.commands import EvalConfig
from vqtrain.data.assembly import Request, survey_dataset
from vqtrain.data.findings import Findings
from vqtrain.errors import UsageError
from vqtrain.policy_io.lookup import load_policy


class Chunks(NamedTuple):
    actions: NDArray[np.float32]  # (N, chunk_size, A), in the dataset's units
    states: NDArray[np.float32]  # (N, S), where each chunk begins
    episodes: NDArray[np.int64]  # (N,)
    timesteps: NDArray[np.int64]  # (N,), counted from each episode's start


def load_chunks(path_or_hub_id: str | Path, /, **flags: Any) -> Chunks:
    """Every whole chunk of a dataset, as recorded. `flags` are those of `vqtrain eval`, and must name the dataset."""
    config = layers.load(EvalConfig, None, flags.items())
    if not config.dataset.is_given:
        raise UsageError("Name the data, as in load_chunks(run, dataset={'root': 'my_dataset'}).")
    policy = load_policy(path_or_hub_id)
    request = Request(config.dataset, policy.config, config.rename_map, config.num_workers, policy.features)
    dataset = survey_dataset(request, Findings())
    dataset.findings.raise_problems()

    size = policy.config.action_chunk_size
    every = np.arange(len(dataset.actions))
    starts = every[every + size - 1 <= dataset.stretch_bounds(every)[1]]
    episode_indices = dataset.episode_indices(starts)
    first_timesteps = np.array([span.start for span in dataset.episodes.values()])
    return Chunks(
        actions=dataset.space.decode(dataset.actions[starts[:, None] + np.arange(size)]),
        states=dataset.space.decode_state(dataset.state[starts]),
        episodes=np.array(list(dataset.episodes))[episode_indices],
        timesteps=starts - first_timesteps[episode_indices],
    )
