"""The actions that move a state column, as arrays."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.runtime.action_space import ActionSpace


class Drives(NamedTuple):
    actions: list[int]
    columns: list[int]
    # In a tick, a column moves by its gain times a velocity, or times its gap to a position.
    gains: NDArray[np.float64]
    is_position: NDArray[np.bool_]
    scales: NDArray[np.float64]
    offsets: NDArray[np.float64]

    @classmethod
    def of(cls, space: ActionSpace) -> "Drives":
        actions = list(space.drives)
        gains, scales, offsets = (
            np.array([getattr(space.joints[a], name) for a in actions]) for name in ("gain", "scale", "offset")
        )
        return cls(actions, list(space.drives.values()), gains, space.is_followed[actions], scales, offsets)

    def commands(self, actions: NDArray[np.float32]) -> NDArray[np.float64]:
        """Of whole actions (..., A), those that drive, with positions in their joints' own terms."""
        return np.asarray((actions[..., self.actions] - self.offsets) / self.scales)
