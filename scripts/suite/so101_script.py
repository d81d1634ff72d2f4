"""A scripted way to put a block on the plate with the SO-101, at a person's uneven pace."""

import mujoco
import numpy as np

from vqtrain.evaluation.arms.so101 import HALF_BLOCK, SO101
from vqtrain.evaluation.arms.so101_scene import FPS, to_radians, to_units

OPEN, SHUT = 55, 15
# In the hand's frame: the middle of a block that lies between the open jaws.
GRASP_POINT = np.array([0.02, 0, -0.089])


def reach(
    model: mujoco.MjModel, start: np.ndarray, place: np.ndarray, grasp_point: np.ndarray, roll: float = -90
) -> np.ndarray:
    """The five arm joints that bring `grasp_point` to `place`, with the hand pointing down and at `roll` degrees."""
    data, moving, turning = mujoco.MjData(model), np.zeros((3, model.nv)), np.zeros((3, model.nv))
    data.qpos[:6], hand = to_radians(start), data.body("gripper")
    data.qpos[4] = np.radians(roll)
    for _ in range(60):
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        axes = hand.xmat.reshape(3, 3)
        point = hand.xpos + axes @ grasp_point
        mujoco.mj_jac(model, data, moving, turning, point, hand.id)
        # A tilt of one radian weighs as much as a miss of 2 cm, so that a place out of reach tilts the hand.
        slope = np.vstack([moving, 0.02 * turning])[:, :4]
        miss = np.hstack([place - point, 0.02 * np.cross(axes[:, 2], [0, 0, 1])])
        change = np.linalg.solve(slope.T @ slope + 1e-4 * np.eye(4), slope.T @ miss)
        data.qpos[:4] = np.clip(data.qpos[:4] + change, *model.jnt_range[:4].T)
    return to_units(data.qpos[:6])[:5]


def pick_and_place(arm: SO101, random: np.random.Generator) -> np.ndarray:
    """An episode's joint targets."""
    block, plate = arm.numbers()["objects"].reshape(2, 3)
    up, release = np.array([0, 0, 0.06]), plate + np.array([0, 0, HALF_BLOCK + 0.008])
    moves = [  # seconds, place, gripper
        (1.0, block + up, OPEN),
        (0.7, block, OPEN),
        (0.4, block, SHUT),
        (0.5, block + up, SHUT),
        (0.9, release + up, SHUT),
        (0.5, release, SHUT),
        (0.4, release, OPEN),
        (0.4, release + up, OPEN),
    ]
    targets = [arm.numbers()["agent_pos"]] * (1 + random.integers(10))
    for seconds, place, grip in moves:
        start, end = (
            targets[-1],
            np.append(reach(arm.model, targets[-1], place + random.normal(0, 0.0015, 3), GRASP_POINT), grip),
        )
        done = np.linspace(0, 1, 1 + round(seconds * FPS * random.uniform(0.8, 1.25)))[1:, None]
        targets += list(start + (done + done**2 * (3 - 2 * done)) / 2 * (end - start))
    return np.array(targets)
