"""Two scripted ways to pass a cube from ALOHA's right hand to its left. Each returns an episode's joint targets."""

from typing import NamedTuple

import mujoco
import numpy as np
from dm_control.mujoco import Physics
from gym_aloha.constants import ASSETS_DIR
from gym_aloha.tasks.sim_end_effector import TransferCubeEndEffectorTask

from vqtrain.evaluation.arms.aloha import Aloha

N_TICKS = 400
HANDOVER = np.array([0, 0.5, 0.25])
WRIST_TO_FINGERTIPS = 0.135
OPEN, SHUT = 1, 0
X, Y, Z = np.eye(3)


class Pose(NamedTuple):
    tick: int
    fingertips: np.ndarray
    orientation: np.ndarray  # a quaternion
    grip: float


def rotation(*turns: tuple[np.ndarray, float]) -> np.ndarray:
    """The quaternion of turns, each in degrees about one of the hand's own axes."""
    whole, turn = np.array([1.0, 0, 0, 0]), np.zeros(4)
    for axis, degrees in turns:
        mujoco.mju_axisAngle2Quat(turn, axis, np.radians(degrees))
        mujoco.mju_mulQuat(whole, whole.copy(), turn)
    return whole


def between(times: np.ndarray, key_times: list | np.ndarray, key_values: list | np.ndarray) -> np.ndarray:
    return np.stack([np.interp(times, key_times, column) for column in np.transpose(key_values)], axis=1)


def steady(arm: Aloha, random: np.random.Generator) -> np.ndarray:
    """As ACT's data was made: a twin scene's hands are pulled along straight lines, and its joints are read off."""
    twin = Physics.from_xml_path(str(ASSETS_DIR / "bimanual_viperx_end_effector_transfer_cube.xml"))
    rules, cube_pose = TransferCubeEndEffectorTask(), arm.numbers()["environment_state"]
    twin.model.eq_data[:, :6] = [WRIST_TO_FINGERTIPS, 0, -0.002, 0, 0, 0]  # Pull at the fingertips, not the wrist.
    with twin.reset_context():
        rules.initialize_episode(twin)
        twin.data.qpos[-7:] = cube_pose
    cube, level, rolled, tilted = cube_pose[:3], rotation(), rotation((X, 90)), rotation((Y, -60))
    waiting, taking = HANDOVER - 0.1 * X - 0.02 * Z, HANDOVER + 0.02 * X - 0.02 * Z
    left = [
        Pose(0, twin.data.mocap_pos[0], level, SHUT),
        Pose(100, waiting, rolled, OPEN),
        Pose(260, taking, rolled, OPEN),
        Pose(310, taking, rolled, SHUT),
        Pose(360, waiting, level, SHUT),
    ]
    right = [
        Pose(0, twin.data.mocap_pos[1], level, SHUT),
        Pose(90, cube + 0.08 * Z, tilted, OPEN),
        Pose(130, cube - 0.015 * Z, tilted, OPEN),
        Pose(170, cube - 0.015 * Z, tilted, SHUT),
        Pose(200, HANDOVER + 0.05 * X, tilted, SHUT),
        Pose(220, HANDOVER, tilted, SHUT),
        Pose(310, HANDOVER, tilted, OPEN),
        Pose(360, HANDOVER + 0.1 * X, tilted, OPEN),
    ]
    hands = [
        between(np.arange(N_TICKS), [pose.tick for pose in poses], [np.hstack(pose[1:]) for pose in poses])
        for poses in (left, right)
    ]
    targets = np.zeros((N_TICKS, 14))
    for tick, command in enumerate(np.hstack(hands)):
        rules.before_step(command, twin)
        twin.step(10)
        targets[tick] = rules.get_qpos(twin)
    targets[:, 6], targets[:, 13] = hands[0][:, -1], hands[1][:, -1]
    return targets


def uneven(arm: Aloha, random: np.random.Generator) -> np.ndarray:
    """More as a person does it: a pause at first, a pace that varies, and joints that waver."""
    cube, rolled = arm.numbers()["objects"], rotation((X, 90))
    down, tilted = rotation((Z, 180), (Y, 90)), rotation((Z, 180), (Y, 60))
    waiting, taking = HANDOVER - 0.1 * X - 0.02 * Z, HANDOVER + 0.01 * X - 0.02 * Z
    left = [
        Pose(100, waiting, rolled, OPEN),
        Pose(220, waiting, rolled, OPEN),
        Pose(270, taking, rolled, OPEN),
        Pose(310, taking, rolled, SHUT),
        Pose(330, taking, rolled, SHUT),
        Pose(380, waiting, rolled, SHUT),
    ]
    right = [
        Pose(90, cube + 0.08 * Z, down, OPEN),
        Pose(130, cube - 0.03 * Z, down, OPEN),
        Pose(165, cube - 0.03 * Z, down, SHUT),
        Pose(185, cube + 0.06 * Z, down, SHUT),
        Pose(230, HANDOVER, tilted, SHUT),
        Pose(305, HANDOVER, tilted, SHUT),
        Pose(330, HANDOVER, tilted, OPEN),
        Pose(380, HANDOVER + 0.1 * X + 0.05 * Z, tilted, OPEN),
    ]
    pace = np.repeat(random.uniform(0.75, 1.25, N_TICKS // 40), 40)
    pace[: random.integers(25)] = 0
    script_time, sides = np.cumsum(pace), []
    for side, poses, home in zip(
        ("left", "right"), (left, right), np.split(arm.numbers()["agent_pos"], 2), strict=True
    ):
        keys = [home]
        for pose in poses:
            keys.append(np.append(reach(arm.model, side, keys[-1][:6], pose), pose.grip))
        waver = random.normal(0, 0.006, (22, 7))
        waver[0] = waver[:, 6] = 0
        glide = between(script_time, [0, *(pose.tick for pose in poses)], keys)
        sides.append(glide + between(script_time, 25 * np.arange(len(waver)), waver))
    return np.hstack(sides)


def hesitant(targets: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """With waits of 0.5 to 2 s before and after each gripper movement and every 4 s or so, and a tremor of 0.07°."""
    grippers = [6, 13]
    is_gripping = np.abs(np.diff(targets[:, grippers], axis=0, append=targets[-1:, grippers])).max(axis=1) > 1e-3
    waits_here = np.diff(is_gripping, prepend=True) | (random.random(len(targets)) < 1 / 200)
    slowed = targets.repeat(1 + waits_here * random.integers(25, 100, len(targets)), axis=0)
    tremor = random.normal(0, 0.0007, slowed.shape)
    for step in range(1, len(tremor)):
        tremor[step] += 0.8 * tremor[step - 1]
    tremor[:, grippers] = 0
    return slowed + tremor


def reach(model: mujoco.MjModel, side: str, angles: np.ndarray, pose: Pose) -> np.ndarray:
    """Inverse kinematics for one arm, by Levenberg-Marquardt steps from `angles`."""
    data, first = mujoco.MjData(model), model.joint(f"vx300s_{side}/waist").id
    hand, joints = data.body(f"vx300s_{side}/gripper_link"), slice(first, first + 6)
    data.qpos[joints] = angles
    moving, turning, twist = np.zeros((3, model.nv)), np.zeros((3, model.nv)), np.zeros(3)
    for _ in range(40):
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        to_world = hand.xmat.reshape(3, 3)
        fingertips = hand.xpos + to_world @ (WRIST_TO_FINGERTIPS * X)
        mujoco.mj_jac(model, data, moving, turning, fingertips, hand.id)
        mujoco.mju_subQuat(twist, pose.orientation, hand.xquat)
        slope, miss = (
            np.vstack([moving, turning])[:, joints],
            np.hstack([pose.fingertips - fingertips, to_world @ twist]),
        )
        change = np.linalg.solve(slope.T @ slope + 1e-3 * np.eye(6), slope.T @ miss)
        data.qpos[joints] = np.clip(data.qpos[joints] + change, *model.jnt_range[joints].T)
    return data.qpos[joints].copy()
