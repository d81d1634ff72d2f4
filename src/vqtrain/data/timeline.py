"""What came before each timestep, as a policy that imitates the data will have seen it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Timeline(NamedTuple):
    """Excludes the waits that are not imitated. Includes what a policy did before a correction, if recorded."""

    states: NDArray[np.float32]
    # By timestep of the dataset:
    places: Integers  # its index in `states`
    ages: Integers  # how many timesteps of its episode and task came before it

    def before(self, timesteps: Integers, ages: Integers) -> NDArray[np.float32]:
        """The states (B, H, S) at `ages` (B, H) or (H,) timesteps before `timesteps`. Padded with the first state."""
        return self.states[self.places[timesteps, None] - np.minimum(ages, self.ages[timesteps, None])]
