"""What turns recorded samples into a batch for the transformer: a list of transforms, applied in order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.config.features import Camera
from vqtrain.config.policy import PolicyConfig
from vqtrain.policy.batch import Batch

Timesteps = NDArray[np.int64]
# Gives this training step's generator for a named purpose.
Generators = Callable[[str], np.random.Generator]

# This share of the samples goes without its task, which gives a fine-tune's new tasks a vector to start from.
_TASK_DROPOUT = 0.1


class Transform:
    """It draws for the global batch and is applied to each rank's part, so the number of ranks changes nothing."""

    name: str

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        """An array with an entry for each of the `timesteps`."""
        raise NotImplementedError

    def apply(self, batch: Batch, drawn: Tensor) -> Batch:
        """By default the draw goes with the batch, and the model applies it on its device."""
        return batch._replace(draws=batch.draws | {self.name: drawn})


class Target(Transform):
    """Adds what a loss term needs beyond the recorded actions."""

    def apply(self, batch: Batch, drawn: Tensor) -> Batch:
        return batch._replace(targets=batch.targets | {self.name: drawn})


@dataclass(eq=False)
class RandomCrop(Transform):
    """Each crop's top and left, as (B, cameras, 2)."""

    name = "corners"
    cameras: list[Camera]

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        margins = np.array([np.subtract(camera.resized, camera.cropped) for camera in self.cameras])
        return generators("crop").integers(margins + 1, size=(len(timesteps), *margins.shape))


@dataclass(eq=False)
class ColourJitter(Transform):
    name = "colours"
    n_cameras: int

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        return generators("colour").random((len(timesteps), self.n_cameras, 6), np.float32)


@dataclass(eq=False)
class KeypointNoise(Transform):
    name = "keypoint_noise"
    policy: PolicyConfig
    n_cameras: int
    share: float  # of --policy.state_noise

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        shape = (len(timesteps), self.n_cameras, self.policy.n_frames, 2 * self.policy.spatial_softmax_num_keypoints)
        return generators("keypoints").standard_normal(shape, np.float32) * self.share * self.policy.state_noise


class TaskDropout(Transform):
    name = "has_task"

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        return generators("task").random(len(timesteps)) >= _TASK_DROPOUT

    def apply(self, batch: Batch, drawn: Tensor) -> Batch:
        seen = batch.observation
        assert seen.task is not None
        return batch._replace(observation=seen._replace(task=seen.task * drawn))


@dataclass(eq=False)
class CodeSampling(Transform):
    """Uniform noise that draws the codes on which offsets are trained. Without it, they are the true codes."""

    name = "code_noise"
    policy: PolicyConfig

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        shape = (len(timesteps), len(self.policy.query_steps), self.policy.vqvae_n_layers, self.policy.vqvae_n_embed)
        return generators("codes").random(shape, np.float32)
