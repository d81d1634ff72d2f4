"""An SO-101 puts a large block on a plate. With two blocks, the task names the one to take."""

import functools
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from vqtrain.errors import UsageError
from vqtrain.evaluation.arms import CHORE_STEPS
from vqtrain.evaluation.arms.so101_scene import JOINTS, SO101Arm, add_block, add_plate, empty_table

HALF_BLOCK = 0.018
# Each task's blocks, the wanted one first.
TASKS = {"pick-place": ["red"], "pick-red": ["red", "blue"], "pick-blue": ["blue", "red"]}

_HOME = np.array([0, -60, 30, 80, 0, 5])
_PLATE_RADIUS = 0.045


@functools.cache
def _scene(colours: tuple[str, ...]) -> mujoco.MjModel:
    spec = empty_table(grip_torque=0.5, mesh_grid=0.003)
    add_plate(spec, _PLATE_RADIUS)
    for colour in colours:
        add_block(spec, colour, HALF_BLOCK)
    return spec.compile()


class SO101(SO101Arm):
    def __init__(self, task: str, **options: Any) -> None:
        if task not in TASKS:
            raise UsageError(f"--env.type=so101 needs one of these as --env.task: {', '.join([*CHORE_STEPS, *TASKS])}.")
        super().__init__(task, _scene(tuple(TASKS[task])), **options)

    def numbers(self) -> dict[str, NDArray[Any]]:
        return {
            "agent_pos": self.joints,
            "environment_state": np.append(self.blocks, self.plate),
            "objects": np.append(self.blocks[0, :3], self.plate),
        }

    def set_up(self, seed: int | None) -> None:
        random = self.np_random
        self.start_at(_HOME + random.uniform(-3, 3, len(JOINTS)))
        if len(self.blocks) == 1:
            places = random.uniform([0.17, -0.12], [0.26, -0.02], (1, 2))
            self.plate[:2] = random.uniform([0.16, 0.08], [0.24, 0.14])
        else:
            sides = random.permutation([[1, 1], [1, -1]])
            places = sides * random.uniform([0.17, 0.07], [0.23, 0.13], (2, 2))
            self.plate[:2] = 0.25, 0
        for block, (x, y) in zip(self.blocks, places, strict=True):
            yaw = np.arctan2(y, x) + random.uniform(-0.2, 0.2)
            block[:] = x, y, HALF_BLOCK, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)
        mujoco.mj_forward(self.model, self.data)
        self._starts = self.blocks[:, :3].copy()

    def step(self, action: NDArray[np.float32]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.drive(action)
        if (np.linalg.norm(self.blocks[1:, :3] - self._starts[1:], axis=1) > HALF_BLOCK).any():
            return self.observe(), 0, True, False, {"is_success": False, "outcome": "moved the other block"}
        wanted = self.blocks[0]
        is_down = np.linalg.norm(wanted[:2] - self.plate[:2]) < _PLATE_RADIUS and wanted[2] < 1.5 * HALF_BLOCK
        is_success = bool(is_down and self.joints[-1] > 40)
        return self.observe(), float(is_success), is_success, False, {"is_success": is_success}
