"""Whether a policy moves in the direction that the demonstration took. Unlike a per-step error, it ignores speed."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Split
from vqtrain.evaluation.drives import Drives
from vqtrain.evaluation.scores import Scores
from vqtrain.runtime.column_stats import ColumnStats

Timesteps = NDArray[np.int64]
Directions = NDArray[np.float64]

_NEIGHBOURS = 15
_MOST_KNOWN_TIMESTEPS = 3000
_TIMESTEPS_AHEAD = 1000
# A move under this share of the usual one counts as standing still, and scores 0.
_STILL = 0.1
_CLEAR = 0.9


class DirectionScorer:
    """Directions are in the space of the driven joints, each scaled by its standard deviation."""

    def __init__(self, split: Split, chunk_size: int) -> None:
        self.dataset = split.dataset
        self.known = split.training_timesteps[:: len(split.training_timesteps) // _MOST_KNOWN_TIMESTEPS + 1]
        self.drives = Drives.of(self.dataset.space)
        joints = self.dataset.state[:, self.drives.columns].astype(np.float64)
        self.scales = 1 / ColumnStats(joints[self.known]).scales(floor=0.25)
        self.poses = joints * self.scales
        later = np.minimum(self.known + chunk_size, self.dataset.stretch_bounds(self.known)[1])
        self.usual_move = np.linalg.norm(self.poses[later] - self.poses[self.known], axis=1).mean() + 1e-12

    def _directions(self, timesteps: Timesteps) -> Directions:
        """The direction to the first later pose that is a usual move away. Zeros if the episode has no such pose."""
        directions = np.zeros((len(timesteps), len(self.scales)))
        for direction, timestep, end in zip(
            directions, timesteps, self.dataset.stretch_bounds(timesteps)[1] + 1, strict=True
        ):
            moves = self.poses[timestep : min(end, timestep + _TIMESTEPS_AHEAD)] - self.poses[timestep]
            distances = np.linalg.norm(moves, axis=1)
            if len(far := np.flatnonzero(distances > self.usual_move)):
                direction[:] = moves[far[0]] / distances[far[0]]
        return directions

    def _moves(self, timesteps: Timesteps, chunks: NDArray[np.float32]) -> Directions:
        """The move to each chunk's first pose that is a usual move away, or else to its last. In usual moves."""
        drives = self.drives
        driving = self.drives.commands(chunks)
        to_targets = driving - drives.commands(self.dataset.actions[timesteps])[:, None]
        moves = np.where(drives.is_position, to_targets, drives.gains * driving.cumsum(axis=1)) * self.scales
        is_far = np.linalg.norm(moves, axis=2) > self.usual_move
        is_far[:, -1] = True
        return np.asarray(moves[np.arange(len(timesteps)), is_far.argmax(axis=1)] / self.usual_move)

    def _looked_up(self, timesteps: Timesteps) -> Directions:
        """The mean direction taken from the nearest training poses. An episode never looks up its own answer."""
        directions = self._directions(self.known)
        is_moving = directions.any(axis=1)
        directions = directions[is_moving]
        poses = self.poses[self.known][is_moving]
        episodes = self.dataset.episode_indices(self.known[is_moving])
        means = []
        for timestep, episode in zip(timesteps, self.dataset.episode_indices(timesteps), strict=True):
            order = np.square(poses - self.poses[timestep]).sum(axis=1).argsort()
            nearest = order[episodes[order] != episode][:_NEIGHBOURS]
            means.append(directions[nearest].sum(axis=0) / _NEIGHBOURS)
        return np.array(means)

    def scores(self, timesteps: Timesteps, chunks: NDArray[np.float32], recorded: NDArray[np.float32]) -> Scores:
        """The mean cosine of the policy's chunks (B, C, A) at `timesteps`, and of a lookup by the joints alone."""
        directions = self._directions(timesteps)

        def cosines(moves: Directions) -> Directions:
            sizes = np.linalg.norm(moves, axis=1)
            return np.asarray((moves * directions).sum(axis=1) / np.maximum(sizes, _STILL) * (sizes > _STILL))

        # Skip timesteps where the recorded chunk itself points elsewhere, as before a turn or while a gripper closes.
        if not (is_clear := cosines(self._moves(timesteps, recorded)) > _CLEAR).any():
            return {}
        return {
            "heading": float(cosines(self._moves(timesteps, chunks))[is_clear].mean()),
            "lookup_heading": float(cosines(self._looked_up(timesteps))[is_clear].mean()),
        }
