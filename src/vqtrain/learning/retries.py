"""Teaching the policy to try again after a missed grasp, which demonstrations seldom show."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.learning import settings
from vqtrain.learning.batch import Batch
from vqtrain.learning.grasps import successful_grasps
from vqtrain.learning.setup import Setup
from vqtrain.learning.transforms import Generators, Timesteps, Transform, register_transform


@register_transform("missed_grasp")
class MissedGrasp(Transform):
    """Simulates a missed grasp: during some approaches, the gripper's reading is that of a closed, empty gripper.

    An object keeps a gripper from closing fully. So the policy learns to approach again when it sees this reading,
    instead of continuing with an empty gripper.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        dataset = setup.curriculum.split.dataset
        # Per timestep: the grasp that it approaches (or -1), that gripper's state column, and its reading when empty.
        self.grasp_timesteps = np.full(len(dataset.actions), -1)
        self.columns = np.zeros(len(dataset.actions), int)
        self.readings = np.zeros(len(dataset.actions), np.float32)
        self.state = dataset.state
        for grasp in successful_grasps(dataset, setup.features.grippers):
            first = max(grasp.timestep - round(settings.RETRY_SECONDS[0] * dataset.fps), grasp.approach_start)
            approach = slice(first, max(first, grasp.timestep - round(settings.RETRY_SECONDS[1] * dataset.fps)))
            self.grasp_timesteps[approach] = grasp.timestep
            self.columns[approach] = grasp.state_column
            self.readings[approach] = grasp.empty_reading

    def is_missed(self, timesteps: Timesteps, generators: Generators) -> NDArray[np.bool_]:
        is_chosen = generators("missed grasp").random(len(timesteps)) < self.setup.policy.missed_grasp_share
        return is_chosen & (self.grasp_timesteps[timesteps] >= 0)

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        """The change (B, 1, S) of the state."""
        changes = np.zeros((len(timesteps), 1, self.state.shape[1]), np.float32)
        columns = self.columns[timesteps]
        closing = self.readings[timesteps] - self.state[timesteps, columns]
        changes[np.arange(len(timesteps)), 0, columns] = closing * self.is_missed(timesteps, generators)
        return changes

    def apply(self, batch: Batch, drawn: Tensor) -> Batch:
        return batch._replace(observation=batch.observation._replace(state=batch.observation.state + drawn))
