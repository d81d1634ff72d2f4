"""What came before each timestep, as a policy that imitates the data will have seen it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Timeline(NamedTuple):
    """It lacks the waits that are not imitated. It has what a policy did before a correction, if that was recorded."""

    states: NDArray[np.float32]
    # By row of the dataset:
    places: Integers  # among `states`
    ages: Integers  # how many timesteps of its episode and task came before it

    def before(self, timesteps: Integers, ages: Integers) -> NDArray[np.float32]:
        """The states (B, H, S) at `ages` (B, H) or (H,) timesteps before `timesteps`. The first fills the rest."""
        return self.states[self.places[timesteps, None] - np.minimum(ages, self.ages[timesteps, None])]
