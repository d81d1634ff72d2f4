"""The waypoint is the arm's pose at its next grasp or release. It is predicted first, and the transformer steers to it.

A person's action chunks vary mostly in timing, which is unpredictable and says little about where an object is.
A waypoint is the same for the whole approach, so every image of the approach teaches that one pose.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqtrain.config.features import Features
from vqtrain.policy.encoder import Encoder
from vqtrain.policy.transformer import initialized_linear

_N_BLOCKS = 2
# The logarithm of an untrained estimator's error, in scaled units.
_FIRST_LOG_ERROR = -2.0
# The transformer also reads the distance magnified by this factor and saturated, which resolves the last millimetres.
_MAGNIFICATION = 5.0


class Estimates(NamedTuple):
    """From each of E estimators, for the J joints of a waypoint, in scaled units."""

    poses: Tensor  # (E, B, J)
    log_errors: Tensor  # (E, B, J): the error that the estimator predicts for itself

    def combined(self) -> Tensor:
        """(B, J), weighted by inverse variance."""
        return (self.poses * (-2 * self.log_errors).softmax(dim=0)).sum(dim=0)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.input = initialized_linear(width, 2 * width)
        self.output = initialized_linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + self.output(F.gelu(self.input(self.norm(x))))
        return output


class _Estimator(nn.Module):
    def __init__(self, n_inputs: int, width: int, n_joints: int) -> None:
        super().__init__()
        self.input = nn.Linear(n_inputs, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(_N_BLOCKS)))
        self.pose = initialized_linear(width, n_joints)
        self.log_error = initialized_linear(width, n_joints)

    def forward(self, inputs: list[Tensor], task_vector: Tensor | float) -> tuple[Tensor, Tensor]:
        hidden = self.blocks(self.input(torch.cat(inputs, dim=-1)) + task_vector)
        return self.pose(hidden), self.log_error(hidden.detach()) + _FIRST_LOG_ERROR


class WaypointPredictor(nn.Module):
    """A fixed camera shows where the waypoint is, and a camera on the arm shows how far away it is.

    So the fixed cameras share an estimator of the pose, and each moving camera has an estimator of the distance. They
    are trained separately, because the policy would otherwise rely on one camera and ignore the others.
    """

    columns: Tensor

    def __init__(
        self, features: Features, state_width: int, encoders: list[Encoder], width: int, history_width: int
    ) -> None:
        super().__init__()
        columns = list(features.waypoint_joints.values())
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        self.moving = [n for n, encoder in enumerate(encoders) if encoder.camera.mount == "moving"]
        self.fixed = [n for n in range(len(encoders)) if n not in self.moving]

        def estimator(cameras: list[int]) -> _Estimator:
            return _Estimator(
                state_width + sum(encoders[n].width for n in cameras) + history_width, width, len(columns)
            )

        self.of_pose = estimator(self.fixed) if self.fixed or history_width or not self.moving else None
        self.of_distance = nn.ModuleList(estimator([n]) for n in self.moving)
        self.embedding = nn.Linear(2 * len(columns), width)

    def joints(self, scaled_state: Tensor) -> Tensor:
        """The newest step's pose (B, J), out of a scaled state (B, N, D)."""
        return scaled_state[:, -1].index_select(-1, self.columns)

    def forward(
        self,
        pose: Tensor,
        states: tuple[Tensor, Tensor],
        cameras: list[Tensor],
        task_vector: Tensor | float,
        past: list[Tensor],
    ) -> Estimates:
        """`pose` (B, J) is where the images were taken. `states` (B, N, D) go to the two kinds of estimator."""
        with_fixed = states[0][:, -1]
        with_moving = states[1][:, -1]
        newest = [features[:, -1] for features in cameras]
        estimates = []
        if self.of_pose:
            fixed_cameras = [newest[camera] for camera in self.fixed]
            estimates.append(self.of_pose([with_fixed, *fixed_cameras, *past], task_vector))
        for estimator, camera in zip(self.of_distance, self.moving, strict=True):
            distance, log_error = estimator([with_moving, newest[camera], *past], task_vector)
            estimates.append((pose + distance, log_error))
        poses, log_errors = zip(*estimates, strict=True)
        return Estimates(torch.stack(poses), torch.stack(log_errors))

    def embedded(self, waypoint: Tensor, pose: Tensor) -> Tensor:
        """The distance to the waypoint, as a token (B, D)."""
        distance = waypoint - pose
        embedded: Tensor = self.embedding(torch.cat([distance, (_MAGNIFICATION * distance).tanh()], dim=-1))
        return embedded
