"""We perturb the state and keep the demonstrated path as the target, so that the policy learns to recover."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.config.features import Features
from vqtrain.learning import settings
from vqtrain.learning.batch import Batch
from vqtrain.learning.objects import object_noise_factor, object_scale_factors
from vqtrain.learning.setup import Setup
from vqtrain.learning.transforms import Generators, Timesteps, Transform, register_transform

# Avoids dividing by zero when the arm is nearly still.
_STILL = 0.1


@register_transform("state_perturbation")
class StatePerturbation(Transform):
    """Small noise on every state column, plus a larger perturbation of the robot's joints: (B, N, S)."""

    draw_name = "state_noise"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.policy = setup.policy
        split = setup.curriculum.split
        self.dataset = split.dataset
        state = self.dataset.state[split.training_timesteps]
        deviations = state.std(axis=0, dtype="f8") * object_scale_factors(setup.features, state)
        is_goal = np.arange(len(deviations)) >= self.dataset.present_state.shape[1]
        is_object = np.logical_not(setup.features.is_robot_state) & bool(setup.features.grippers)
        noise = self.policy.state_noise * np.where(is_object, object_noise_factor(setup.features), 1)
        noise_shares = np.maximum(noise, self.policy.goal_noise * is_goal)
        self.noise_scale = (noise_shares * deviations).astype(np.float32)
        perturbation_scale = self.policy.state_push * deviations * setup.features.is_robot_state
        self.perturbation_scale = perturbation_scale.astype(np.float32)
        self.recovery_gains = _recovery_gains(setup.features, self.policy.action_chunk_size)

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        shape = (len(timesteps), self.policy.n_obs_steps, len(self.noise_scale))
        noise = generators("state").standard_normal(shape, np.float32) * self.noise_scale
        return np.asarray(noise + self._perturbations(timesteps, generators("push"))[:, None])

    def _perturbations(self, timesteps: Timesteps, random: np.random.Generator) -> NDArray[np.float32]:
        """(B, S), perpendicular to the path. A shift along the path would need later actions, not a recovery."""
        scale = self.perturbation_scale
        state = self.dataset.state
        directions = random.standard_normal((len(timesteps), len(scale)))
        # Mostly small, to teach precision, and sometimes large, to teach recovery from far away.
        perturbations = directions * random.standard_exponential((len(timesteps), 1))
        reach = max(1, self.policy.action_chunk_size // 4)
        first, last = self.dataset.stretch_bounds(timesteps)
        before = (timesteps - reach).clip(first, last)
        after = (timesteps + reach).clip(first, last)
        moves = (state[after] - state[before]) / np.where(scale, scale, np.inf)
        squared_lengths = np.square(moves).sum(axis=1, keepdims=True)
        along = (perturbations * moves).sum(axis=1, keepdims=True) / (squared_lengths + _STILL)
        return np.asarray((perturbations - along * moves) * scale, np.float32)

    def apply(self, batch: Batch, drawn: Tensor) -> Batch:
        if self.policy.state_push:
            recovery = torch.from_numpy(drawn.numpy()[:, -1:] @ self.recovery_gains)
            batch = batch._replace(actions=batch.actions + recovery)
        return super().apply(batch, drawn)


def _recovery_gains(features: Features, chunk_size: int) -> NDArray[np.float32]:
    """(S, A): the change of each action that undoes a state perturbation."""
    gains = np.zeros((len(features.state_names), len(features.action_names)), np.float32)
    for action, column in features.space.drives.items():
        gains[column, action] = features.space.joints[action].recovery_gain(settings.UNDONE_SHARE, chunk_size)
    return gains
