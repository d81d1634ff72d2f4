"""ALOHA's two arms, in gym-aloha's scenes and with its rewards. An action is 14 joint targets, at 50 a second.

gym-aloha's own environment draws three cameras at each step, and declares bounds that its joint angles exceed.
"""

import functools
from typing import Any, ClassVar

import gymnasium
import numpy as np
from dm_control.mujoco import Physics
from dm_control.rl.control import PhysicsError
from gym_aloha import constants, utils
from gym_aloha.tasks import sim
from numpy.typing import NDArray

from vqtrain.errors import UsageError
from vqtrain.evaluation.arms import MAIN_CAMERA, WRIST_CAMERA
from vqtrain.evaluation.arms.arm import Arm

_TASKS = {
    "AlohaTransferCube-v0": ("transfer_cube", sim.TransferCubeTask, utils.sample_box_pose),
    "AlohaInsertion-v0": ("insertion", sim.InsertionTask, utils.sample_insertion_pose),
}


@functools.cache
def _scene(name: str) -> Physics:
    return Physics.from_xml_path(str(constants.ASSETS_DIR / f"bimanual_viperx_{name}.xml"))


class Aloha(Arm):
    cameras: ClassVar = {MAIN_CAMERA: "top", WRIST_CAMERA: "right_wrist"}
    free_places: ClassVar = [(x, y) for x in (-0.3, 0.0, 0.3) for y in (0.3, 0.78)]
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (14,))

    def __init__(self, task: str, **options: Any) -> None:
        if task not in _TASKS:
            raise UsageError(f"--env.type=aloha needs --env.task={' or '.join(_TASKS)}.")
        super().__init__(task, **options)
        scene, rules, self._place_objects = _TASKS[task]
        self.physics = _scene(scene).copy()
        self.rules = rules()
        self.model = self.physics.model.ptr
        self.data = self.physics.data.ptr

    def numbers(self) -> dict[str, NDArray[Any]]:
        poses = self.rules.get_env_state(self.physics)
        positions = poses.reshape(-1, 7)[:, :3].ravel()
        return {"agent_pos": self.rules.get_qpos(self.physics), "environment_state": poses, "objects": positions}

    def set_up(self, seed: int | None) -> None:
        sim.BOX_POSE[0] = np.ravel(self._place_objects(seed))  # gym-aloha's tasks read this global.
        self.rules.initialize_episode(self.physics)

    def step(self, action: NDArray[np.float32]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.rules.before_step(action.astype(np.float64), self.physics)
        try:
            self.physics.step(round(constants.DT / self.physics.timestep()))
        except PhysicsError:  # Wild actions can do that.
            self.physics.reset()
            return self.observe(), 0.0, True, False, {"is_success": False, "outcome": "made the simulation unstable"}
        reward = self.rules.get_reward(self.physics)
        is_success = reward == self.rules.max_reward
        return self.observe(), float(reward), is_success, False, {"is_success": is_success}
