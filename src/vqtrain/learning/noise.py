"""The simple transforms: noise, crops and dropout masks. Most only draw values, which `losses.py` then applies."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.learning import settings
from vqtrain.learning.batch import Batch
from vqtrain.learning.setup import Setup
from vqtrain.learning.transforms import Generators, Timesteps, Transform, register_transform


@register_transform("random_crop")
class RandomCrop(Transform):
    """Each crop's top and left, as (B, cameras, 2)."""

    draw_name = "corners"

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        margins = np.array([np.subtract(camera.resized, camera.cropped) for camera in self.setup.features.cameras])
        return generators("crop").integers(margins + 1, size=(len(timesteps), *margins.shape))


@register_transform("colour_jitter")
class ColourJitter(Transform):
    draw_name = "colours"

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        return generators("colour").random((len(timesteps), len(self.setup.features.cameras), 6), np.float32)


@register_transform("keypoint_noise")
class KeypointNoise(Transform):
    draw_name = "keypoint_noise"

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        policy = self.setup.policy
        n_cameras = len(self.setup.features.cameras)
        shape = (len(timesteps), n_cameras, policy.n_frames, 2 * policy.spatial_softmax_num_keypoints)
        share = settings.FROZEN_KEYPOINT_NOISE if self.setup.has_frozen_encoder else 1
        return generators("keypoints").standard_normal(shape, np.float32) * share * policy.state_noise


@register_transform("task_dropout")
class TaskDropout(Transform):
    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        return generators("task").random(len(timesteps)) >= settings.TASK_DROPOUT

    def apply(self, batch: Batch, drawn: Tensor) -> Batch:
        observation = batch.observation
        assert observation.task is not None
        return batch._replace(observation=observation._replace(task=observation.task * drawn))


@register_transform("code_sampling")
class CodeSampling(Transform):
    """Uniform noise for sampling the codes on which offsets are trained. Without it, the true codes are used."""

    draw_name = "code_noise"

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        policy = self.setup.policy
        shape = (len(timesteps), len(policy.query_steps), policy.vqvae_n_layers, policy.vqvae_n_embed)
        return generators("codes").random(shape, np.float32)


@register_transform("joint_blur")
class JointBlur(Transform):
    """Noise (B, 1, S) on the joints that a moving camera's estimator reads, so that it relies on the image."""

    draw_name = "joint_blur"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        deviations = setup.dataset.state[setup.curriculum.split.training_timesteps].std(axis=0, dtype="f8")
        self.scale = (setup.policy.joint_blur * deviations * setup.features.is_robot_state).astype(np.float32)

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        noise = generators("joint blur").standard_normal((len(timesteps), 1, len(self.scale)), np.float32)
        return np.asarray(noise * self.scale)


@register_transform("camera_dropout")
class CameraDropout(Transform):
    """Hides the cameras from the transformer, which would otherwise recognize episodes and ignore the waypoint."""

    draw_name = "sees_cameras"

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        return generators("camera dropout").random((len(timesteps), 1, 1)) >= self.setup.policy.camera_dropout
