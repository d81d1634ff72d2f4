"""Whether a policy heads where the person went next. Unlike an error taken tick by tick, that ignores their pace."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Split
from vqtrain.evaluation.drives import Drives

Timesteps = NDArray[np.int64]
Ways = NDArray[np.float64]

_NEIGHBOURS = 15
_MOST_KNOWN_TIMESTEPS = 3000
_TIMESTEPS_AHEAD = 1000
# A move under this share of the usual one counts as standing still, and scores 0.
_STILL = 0.1
_CLEAR = 0.9


class DirectionScorer:
    """A way is a direction among the joints that the actions drive, each counted in its own deviations."""

    def __init__(self, split: Split, chunk_size: int) -> None:
        self.dataset = split.dataset
        self.known = split.training_timesteps[:: len(split.training_timesteps) // _MOST_KNOWN_TIMESTEPS + 1]
        self.drives = Drives.of(self.dataset.space)
        joints = self.dataset.state[:, self.drives.columns].astype(np.float64)
        deviations = joints[self.known].std(axis=0)
        # A joint that only trembles counts for little.
        self.scales = 1 / np.maximum(deviations, 0.25 * np.median(deviations) + 1e-12)
        self.places = joints * self.scales
        later = np.minimum(self.known + chunk_size, self.dataset.stretch_bounds(self.known)[1])
        self.usual_move = np.linalg.norm(self.places[later] - self.places[self.known], axis=1).mean() + 1e-12

    def _ways(self, timesteps: Timesteps) -> Ways:
        """Towards the first later place that is a usual move away; zeros where the episode gets no further."""
        ways = np.zeros((len(timesteps), len(self.scales)))
        for way, timestep, end in zip(ways, timesteps, self.dataset.stretch_bounds(timesteps)[1] + 1, strict=True):
            moves = self.places[timestep : min(end, timestep + _TIMESTEPS_AHEAD)] - self.places[timestep]
            distances = np.linalg.norm(moves, axis=1)
            if len(far := np.flatnonzero(distances > self.usual_move)):
                way[:] = moves[far[0]] / distances[far[0]]
        return ways

    def _moves(self, timesteps: Timesteps, chunks: NDArray[np.float32]) -> Ways:
        """In usual moves: to each chunk's first place that is a usual move away, or else to its last."""
        drives = self.drives
        driving = self.drives.commands(chunks)
        to_targets = driving - drives.commands(self.dataset.actions[timesteps])[:, None]
        moves = np.where(drives.is_position, to_targets, drives.gains * driving.cumsum(axis=1)) * self.scales
        is_far = np.linalg.norm(moves, axis=2) > self.usual_move
        is_far[:, -1] = True
        return np.asarray(moves[np.arange(len(timesteps)), is_far.argmax(axis=1)] / self.usual_move)

    def _looked_up(self, timesteps: Timesteps) -> Ways:
        """The mean way from the nearest training poses."""
        ways = self._ways(self.known)
        ways, places = ways[ways.any(axis=1)], self.places[self.known][ways.any(axis=1)]
        nearest = (
            np.square(places - self.places[timestep]).sum(axis=1).argsort()[:_NEIGHBOURS] for timestep in timesteps
        )
        return np.array([ways[own].sum(axis=0) / _NEIGHBOURS for own in nearest])

    def scores(
        self, timesteps: Timesteps, chunks: NDArray[np.float32], recorded: NDArray[np.float32]
    ) -> dict[str, float]:
        """The mean cosine of the policy's chunks (B, C, A) at `timesteps`, and of a lookup by the joints alone."""
        ways = self._ways(timesteps)

        def cosines(moves: Ways) -> Ways:
            sizes = np.linalg.norm(moves, axis=1)
            return np.asarray((moves * ways).sum(axis=1) / np.maximum(sizes, _STILL) * (sizes > _STILL))

        # Before a turn, or while a gripper closes, the person's own chunk leads elsewhere, and so should the policy's.
        if not (is_clear := cosines(self._moves(timesteps, recorded)) > _CLEAR).any():
            return {}
        moves = {"heading": self._moves(timesteps, chunks), "lookup_heading": self._looked_up(timesteps)}
        return {name: float(cosines(own)[is_clear].mean()) for name, own in moves.items()}
