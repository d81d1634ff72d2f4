"""Meta-World's Sawyer. An action is the hand's velocity and the grip, from -1 to 1, at 80 a second."""

import copy
import functools
from typing import Any, ClassVar

import gymnasium
import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from numpy.typing import NDArray

from vqtrain.config.features import Size
from vqtrain.errors import UsageError, did_you_mean
from vqtrain.evaluation.arms import MAIN_CAMERA, WRIST_CAMERA
from vqtrain.evaluation.arms.arm import Arm
from vqtrain.evaluation.arms.variations import Image

# Where LeRobot moves the camera to.
_CAMERA_POSITION = (0.75, 0.075, 0.7)


_compiled = functools.cache(mujoco.MjModel.from_xml_path)


def _fresh_scene(env: Any) -> tuple[mujoco.MjModel, mujoco.MjData]:
    """Replaces gymnasium's method, which compiles the scene for every episode: a third of a rollout's time."""
    model = copy.copy(_compiled(env.fullpath))
    return model, mujoco.MjData(model)


class MetaWorld(Arm):
    cameras: ClassVar = {MAIN_CAMERA: "corner2", WRIST_CAMERA: "gripperPOV"}
    free_places: ClassVar = [(x, y) for x in (-0.33, 0.33) for y in (0.45, 0.65, 0.85)]
    action_space = gymnasium.spaces.Box(-1, 1, (4,))

    def __init__(self, task: str, **options: Any) -> None:
        name = task.removeprefix("metaworld-").removesuffix("-v3") + "-v3"
        if name not in ALL_V3_ENVIRONMENTS:
            raise UsageError(
                "--env.type=metaworld needs one of its tasks, such as --env.task=pick-place-v3."
                + did_you_mean(name, ALL_V3_ENVIRONMENTS)
            )
        super().__init__(name, **options)
        self._env: Any = type(name, (ALL_V3_ENVIRONMENTS[name],), {"_initialize_simulation": _fresh_scene})()
        # Meta-World's own tasks each freeze one placement. Here every reset draws one from its seed.
        self._env._set_task_called = self._env.seeded_rand_vec = True
        self._env._freeze_rand_vec = self._env._partially_observable = False
        vars(self._env).pop("sawyer_observation_space", None)  # Cached with bounds that hide the goal.
        self.model = self._env.model
        self.data = self._env.data
        self.model.camera(self.cameras[MAIN_CAMERA]).pos = _CAMERA_POSITION

    def numbers(self) -> dict[str, NDArray[Any]]:
        state = self._state
        return {"agent_pos": state[:4], "environment_state": state, "objects": np.concatenate([state[4:7], state[-3:]])}

    def draw(self, name: str, size: Size) -> Image:
        image = super().draw(name, size)
        return np.ascontiguousarray(np.rot90(image, 2)) if name == MAIN_CAMERA else image  # It is mounted upside down.

    def set_up(self, seed: int | None) -> None:
        if seed is not None:
            self._env.seed(seed)
        self._state: NDArray[np.float64] = self._env.reset()[0]
        mujoco.mj_forward(self.model, self.data)  # Otherwise the first image shows the goal at its old position.

    def step(self, action: NDArray[np.float32]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._state, reward, _, is_out_of_time, info = self._env.step(action)
        return self.observe(), float(reward), bool(info["success"]), is_out_of_time, {"is_success": info["success"]}
