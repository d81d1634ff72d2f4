"""Pushes off a demonstration, from which a policy learns the way back."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from vqtrain.config.features import Features
from vqtrain.learning.setup import Setup

# Of a push, the share that a robot under velocity control should undo within one chunk.
_UNDONE_SHARE = 0.7
# A move whose square is well under this, counted in pushes, is trembling and has no direction.
_STILL = 0.1


class Pushes:
    def __init__(self, setup: Setup, deviations: NDArray[np.float64]) -> None:
        policy, self.dataset = setup.policy, setup.curriculum.split.dataset
        self.scale = (policy.state_push * deviations * _driven_columns(setup.features)).astype(np.float32)
        self.recovery_gains = _recovery_gains(setup.features, policy.action_chunk_size)
        self.reach = max(1, policy.action_chunk_size // 4)

    def draw(self, rows: NDArray[np.int64], random: Generator) -> NDArray[np.float32]:
        """(B, S), across the path. A state that is further along it calls for later actions, not for the way back."""
        # Mostly small, for precision, and now and then large, for the way back from afar.
        pushes = random.standard_normal((len(rows), len(self.scale))) * random.standard_exponential((len(rows), 1))
        before, after = np.stack([rows - self.reach, rows + self.reach]).clip(*self.dataset.stretch_bounds(rows))
        ways = (self.dataset.state[after] - self.dataset.state[before]) / np.where(self.scale, self.scale, np.inf)
        along = (pushes * ways).sum(axis=1, keepdims=True) / (np.square(ways).sum(axis=1, keepdims=True) + _STILL)
        return np.asarray((pushes - along * ways) * self.scale, np.float32)


def _driven_columns(features: Features) -> NDArray[np.bool_]:
    """Per state column, whether it belongs to a vector that the actions move. An object's place is not pushed."""
    mask, driven = np.zeros(len(features.state_names), bool), set(features.space.drives.values())
    for columns in (features.state_columns(vector.key) for vector in features.states):
        mask[columns] = bool(driven.intersection(columns))
    return mask


def _recovery_gains(features: Features, chunk_size: int) -> NDArray[np.float32]:
    """(S, A): by how much to change each velocity for a push of the state. A position target leads back as it is."""
    gains = np.zeros((len(features.state_names), len(features.action_names)), np.float32)
    for action, joint in enumerate(features.space.joints):
        if joint.kind == "velocity" and joint.state is not None and not joint.levels:
            gains[joint.state, action] = -_UNDONE_SHARE / (joint.gain * chunk_size)
    return gains
