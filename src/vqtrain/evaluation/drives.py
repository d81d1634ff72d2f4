"""The actions that move a state column, as arrays."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.runtime.action_space import ActionSpace


class Drives(NamedTuple):
    actions: list[int]
    columns: list[int]
    # In one control step, a column moves by its gain times a velocity, or times its gap to a target position.
    gains: NDArray[np.float64]
    is_position: NDArray[np.bool_]
    scales: NDArray[np.float64]
    offsets: NDArray[np.float64]

    @classmethod
    def of(cls, space: ActionSpace) -> "Drives":
        actions = list(space.drives)
        joints = [space.joints[action] for action in actions]
        gains = np.array([joint.gain for joint in joints])
        scales = np.array([joint.scale for joint in joints])
        offsets = np.array([joint.offset for joint in joints])
        return cls(actions, list(space.drives.values()), gains, space.is_followed[actions], scales, offsets)

    def commands(self, actions: NDArray[np.float32]) -> NDArray[np.float64]:
        """The columns of `actions` (..., A) that drive a joint, with positions in the units of its readings."""
        return np.asarray((actions[..., self.actions] - self.offsets) / self.scales)
