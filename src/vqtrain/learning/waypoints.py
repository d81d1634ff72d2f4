"""The targets and the noise with which waypoints are learned. `policy/waypoints.py` says what they are for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vqtrain.learning.grasps import grasps_and_releases
from vqtrain.learning.setup import Setup
from vqtrain.learning.transforms import Generators, Target, Timesteps, Transform

# A waypoint stays the target for this share of a chunk after it is reached, while the gripper finishes its move.
_GRACE = 0.6
# In deviations of each joint.
_JOINT_BLUR = 0.2
_CAMERA_DROPOUT = 0.5


class Waypoints(Target):
    """The state (B, 1, S) with the arm at its next waypoint. NaN where a correction ends before it reaches one."""

    name = "waypoint"

    def __init__(self, setup: Setup) -> None:
        self.dataset = dataset = setup.curriculum.split.dataset
        self.joints = setup.features.waypoint_joints
        timesteps = np.arange(len(dataset.actions))
        first, last = dataset.stretch_bounds(timesteps)
        events = np.union1d(grasps_and_releases(dataset, setup.features.grippers), last)
        earliest = np.maximum(timesteps - round(_GRACE * setup.policy.action_chunk_size), first)
        self.waypoint_timesteps = events[np.searchsorted(events, earliest)]
        # A demonstration's last pose is its last waypoint. Any other stretch just breaks off.
        task_ends = [own[-1] for episode, own in dataset.episodes.items() if dataset.is_whole(episode)]
        self.is_known = (self.waypoint_timesteps < last) | np.isin(last, task_ends)

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        dataset = self.dataset
        later = self.waypoint_timesteps[timesteps]
        state = dataset.state[later]
        for action, column in self.joints.items():
            # The command and not the reading, since closing on an object pulls a compliant arm aside.
            if (joint := dataset.space.joints[action]).kind == "position":
                state[:, column] = (dataset.actions[later, action] - joint.offset) / joint.scale
        return np.where(self.is_known[timesteps, None], state, np.float32("nan"))[:, None]


class JointBlur(Transform):
    """Noise (B, 1, S) on the joints that a moving camera's estimator reads, so that it relies on the image."""

    name = "joint_blur"

    def __init__(self, setup: Setup) -> None:
        split = setup.curriculum.split
        deviations = split.dataset.state[split.training_timesteps].std(axis=0, dtype="f8")
        self.scale = (_JOINT_BLUR * deviations * setup.features.is_robot_state).astype(np.float32)

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        noise = generators("joint blur").standard_normal((len(timesteps), 1, len(self.scale)), np.float32)
        return np.asarray(noise * self.scale)


class CameraDropout(Transform):
    """Hides the cameras from the transformer, which would otherwise recognize episodes and ignore the waypoint."""

    name = "sees_cameras"

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        return generators("camera dropout").random((len(timesteps), 1, 1)) >= _CAMERA_DROPOUT
