"""Episodes as arrays, and samples as an indexed gather from them."""

import functools
import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Camera, Vector
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.cache import FrameCache, open_caches
from vqtrain.data.findings import Findings, brief
from vqtrain.errors import UsageError

_FEWEST_EPISODES_TO_SPLIT = 5
_FRAMES_SAMPLED = 6
# In levels of 255.
_BLACK_BELOW, _FROZEN_BELOW = 10, 6


class Windows(NamedTuple):
    state: NDArray[np.float32]  # (B, N, S)
    actions: NDArray[np.float32]  # (B, L, A)
    is_padding: NDArray[np.bool_]  # (B, L)
    frames: list[NDArray[np.uint8]]  # per camera, (B, F, H, W, 3)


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
    caches: list[FrameCache] = field(default_factory=list)
    frames: list[NDArray[np.uint8]] = field(default_factory=list)  # per camera, (rows, H, W, 3), memory-mapped

    def open_frames(self, n_workers: int, findings: Findings) -> None:
        """Map the frames, decoding them first if they are not cached."""
        self.frames = open_caches(self.caches, n_workers, findings)
        for camera, frames in zip(self.cameras, self.frames, strict=False):
            for fault, episodes in _dead_episodes(frames, self.episodes).items():
                findings.warn(f"{camera.key} is {fault} in {brief(episodes)}.")

    @functools.cached_property
    def _edges(self) -> NDArray[np.int64]:
        return np.array([rows.start for rows in self.episodes.values()] + [len(self.actions)])

    def fingerprint(self) -> str:
        """The same for the same data, wherever it lies."""
        digest = hashlib.sha256("".join(cache.content for cache in self.caches).encode())
        for array in (self._edges, self.state, self.actions):
            digest.update(np.ascontiguousarray(array).ravel().data)
        return digest.hexdigest()[:16]

    def rows_of(self, episodes: list[int]) -> NDArray[np.int64]:
        return np.concatenate(
            [np.arange(0), *(np.arange(self.episodes[e].start, self.episodes[e].stop) for e in episodes)]
        )

    def windows(self, rows: NDArray[np.int64], config: PolicyConfig, with_frames: bool = True) -> Windows:
        """The sample at each row. A step outside the episode repeats the episode's nearest row."""
        episode = np.searchsorted(self._edges, rows, side="right")[:, None]
        wanted = rows[:, None] + np.arange(config.n_window_actions) - (config.n_obs_steps - 1)
        taken = wanted.clip(self._edges[episode - 1], self._edges[episode] - 1)
        observed = taken[:, : config.n_obs_steps]
        frames = [stack.take(observed[:, -config.n_frames :], axis=0) for stack in self.frames if with_frames]
        return Windows(self.state.take(observed, axis=0), self.actions.take(taken, axis=0), taken != wanted, frames)

    def split(self, share: float | None) -> tuple[list[int], list[int]]:
        """The episodes to train on, and those held out: the last ones of each source, as in LeRobot."""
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
        return sorted(episodes[:n_training]), sorted(episodes[n_training:])


def _dead_episodes(frames: NDArray[np.uint8], episodes: dict[int, range]) -> dict[str, list[int]]:
    faults: dict[str, list[int]] = {}
    for episode, rows in episodes.items():
        sample = frames[np.linspace(rows[0], rows[-1], _FRAMES_SAMPLED).astype(int)]
        if np.count_nonzero(sample >= _BLACK_BELOW) < sample.size / 1000:
            faults.setdefault("black", []).append(episode)
        elif len(rows) > 1 and np.ptp(sample, axis=0).max() < _FROZEN_BELOW:
            faults.setdefault("frozen", []).append(episode)
    return faults
