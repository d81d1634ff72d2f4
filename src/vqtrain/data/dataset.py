"""Episodes as arrays, and samples as an indexed gather from them."""

import functools
import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.config.features import Camera, Vector
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.frames.store import FrameStore
from vqtrain.errors import UsageError
from vqtrain.observation import Observation

_FEWEST_EPISODES_TO_SPLIT = 5


class Windows(NamedTuple):
    observation: Observation
    actions: Tensor  # (B, L, A)
    is_padding: Tensor  # (B, L)


@dataclass
class Dataset:
    name: str
    fps: float
    state_vectors: list[Vector]
    action_vectors: list[Vector]
    cameras: list[Camera]
    episodes: dict[int, range]  # each episode's rows
    sources: list[list[int]]  # the episodes of each dataset that was joined
    state: NDArray[np.float32]  # (rows, S)
    actions: NDArray[np.float32]  # (rows, A)
    frames: FrameStore = field(init=False)

    @functools.cached_property
    def _edges(self) -> NDArray[np.int64]:
        return np.array([rows.start for rows in self.episodes.values()] + [len(self.actions)])

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for the same data, wherever it lies."""
        digest = hashlib.sha256(self.frames.digest.encode())
        for array in (self._edges, self.state, self.actions):
            digest.update(np.ascontiguousarray(array).ravel().data)
        return digest.hexdigest()[:16]

    def rows_of(self, episodes: list[int]) -> NDArray[np.int64]:
        return np.concatenate(
            [np.arange(0), *(np.arange(self.episodes[e].start, self.episodes[e].stop) for e in episodes)]
        )

    def episode_places(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """The place of each row's episode among `episodes`."""
        return np.searchsorted(self._edges, rows, side="right") - 1

    def windows(self, rows: NDArray[np.int64], config: PolicyConfig, with_frames: bool = True) -> Windows:
        """The sample at each row. A step outside the episode repeats the episode's nearest row."""
        episode = self.episode_places(rows)[:, None]
        wanted = rows[:, None] + np.arange(config.n_window_actions) - (config.n_obs_steps - 1)
        taken = wanted.clip(self._edges[episode], self._edges[episode + 1] - 1)
        observed = taken[:, : config.n_obs_steps]
        frames = self.frames.take(observed[:, -config.n_frames :]) if with_frames else []
        observation = Observation(
            torch.from_numpy(self.state.take(observed, axis=0)), list(map(torch.from_numpy, frames))
        )
        return Windows(
            observation, torch.from_numpy(self.actions.take(taken, axis=0)), torch.from_numpy(taken != wanted)
        )

    def split(self, share: float | None) -> "Split":
        """Hold out the last episodes of each source, as in LeRobot."""
        lateness = {episode: n / len(source) for source in self.sources for n, episode in enumerate(source)}
        episodes = sorted(self.episodes, key=lateness.__getitem__)
        if share is None:
            share = 0.1 if len(episodes) >= _FEWEST_EPISODES_TO_SPLIT else 0
        n_training = len(episodes) - int(np.ceil(round(share * len(episodes), 6)))
        if not n_training:
            raise UsageError(
                f"--dataset.eval_split={share} leaves none of {len(episodes)} episode(s) to train on. "
                "Lower it, or pass 0."
            )
        return Split(self, sorted(episodes[:n_training]), sorted(episodes[n_training:]))


@dataclass(frozen=True)
class Split:
    """A dataset, with the episodes to train on and those held out."""

    dataset: Dataset
    training: list[int]
    held_out: list[int]

    @functools.cached_property
    def training_rows(self) -> NDArray[np.int64]:
        return self.dataset.rows_of(self.training)

    def identity(self) -> dict[str, Any]:
        dataset = self.dataset
        return {
            "features": [
                item.key for group in (dataset.state_vectors, dataset.cameras, dataset.action_vectors) for item in group
            ],
            "episodes": len(dataset.episodes),
            "held_out_episodes": len(self.held_out),
            "frames": len(dataset.actions),
            "fingerprint": dataset.fingerprint,
        }
