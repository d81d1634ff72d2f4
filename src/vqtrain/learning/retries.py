"""Teaching the policy to try again after a missed grasp, which demonstrations seldom show."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.learning.grasps import successful_grasps
from vqtrain.learning.setup import Setup
from vqtrain.learning.transforms import Generators, Rows, Transform
from vqtrain.policy.batch import Batch

# In seconds before a grasp: the arm is then near the object, but clear of it.
_EARLIEST, _LATEST = 1.5, 0.5
# Of the samples in that time.
_SHARE = 0.3


class MissedGrasp(Transform):
    """Some approaches are shown with the gripper's reading as it is when it has closed on nothing.

    An object keeps a gripper from closing fully. So the policy learns that this reading calls for another approach,
    and not for carrying on with an empty hand.
    """

    name = "missed_grasp"

    def __init__(self, setup: Setup) -> None:
        dataset = setup.curriculum.split.dataset
        # By row: the grasp that it approaches, or -1, with that gripper's state column and its reading when empty.
        self.grasp_rows = np.full(len(dataset.actions), -1)
        self.columns = np.zeros(len(dataset.actions), int)
        self.readings = np.zeros(len(dataset.actions), np.float32)
        self.state = dataset.state
        for grasp in successful_grasps(dataset, setup.features.grippers):
            first = max(grasp.row - round(_EARLIEST * dataset.fps), grasp.approach_start)
            approach = slice(first, max(first, grasp.row - round(_LATEST * dataset.fps)))
            self.grasp_rows[approach] = grasp.row
            self.columns[approach] = grasp.state_column
            self.readings[approach] = grasp.empty_reading

    def is_missed(self, rows: Rows, generators: Generators) -> NDArray[np.bool_]:
        return (generators("missed grasp").random(len(rows)) < _SHARE) & (self.grasp_rows[rows] >= 0)

    def draw(self, rows: Rows, generators: Generators) -> NDArray[Any]:
        """The change (B, 1, S) of the state."""
        changes = np.zeros((len(rows), 1, self.state.shape[1]), np.float32)
        columns = self.columns[rows]
        closing = self.readings[rows] - self.state[rows, columns]
        changes[np.arange(len(rows)), 0, columns] = closing * self.is_missed(rows, generators)
        return changes

    def apply(self, batch: Batch, drawn: Tensor) -> Batch:
        return batch._replace(observation=batch.observation._replace(state=batch.observation.state + drawn))
