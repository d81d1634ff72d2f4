"""A scripted demonstrator for the SO-101's chores, with the habits of a person at a leader arm.

It aims roughly and then corrects, varies its pace and its arcs, trembles, pauses, sometimes misses a grasp and tries
again, and returns home at the end. It looks at the simulator between moves, so each action must be executed before the
next one is asked for.
"""

from collections.abc import Iterator

import mujoco
import numpy as np
from so101_script import reach

from vqtrain.evaluation.arms.chores import HALF_BLOCK, HOME, RELEASED, Place
from vqtrain.evaluation.arms.so101_scene import FPS

Actions = Iterator[np.ndarray]

OPEN, SHUT, STRAIGHT_ROLL = 55, 12, -90
# In the hand's frame: the middle of a block that lies between the jaws.
GRASP_POINT = np.array([0.017, 0, -0.09])
PAUSE_CHANCE, SHORT_GRASP_CHANCE, MOST_GRASPS = 0.1, 0.06, 3
TREMOR_DEGREES, TREMOR_MEMORY = 0.06, 0.9


def above(place: np.ndarray, height: float) -> np.ndarray:
    return place[:3] + np.array([0, 0, height])


def grasp_point(data: mujoco.MjData) -> np.ndarray:
    hand = data.body("gripper")
    return hand.xpos + hand.xmat.reshape(3, 3) @ GRASP_POINT


class Demonstrator:
    def __init__(self, arm: Place, random: np.random.Generator) -> None:
        self.arm, self.random = arm, random
        self.target = arm.joints
        self.tremor = np.zeros(6)

    def demonstrate(self) -> Actions:
        yield from self.glide(self.target, self.random.uniform(0.2, 1))
        yield from getattr(self, self.arm.task.replace("-", "_"))()
        yield from self.glide(HOME + self.random.uniform(-4, 4, 6), 1.1)

    # Movements

    def glide(self, end: np.ndarray, seconds: float) -> Actions:
        start = self.target
        n_steps = max(2, round(FPS * seconds * self.random.uniform(0.7, 1.4)))
        for share in np.arange(1, n_steps + 1) / n_steps:
            self.target = start + (3 * share**2 - 2 * share**3) * (end - start)
            self.tremor = TREMOR_MEMORY * self.tremor + self.random.normal(0, TREMOR_DEGREES, 6)
            yield self.target + self.tremor
        if self.random.random() < PAUSE_CHANCE:
            yield from self.glide(end, self.random.uniform(0.2, 0.8))

    def move(
        self, place: np.ndarray, seconds: float, error: float, grip: float | None = None, roll: float | None = None
    ) -> Actions:
        """`error` is the deviation of the aim across the table, in metres. Heights are judged twice as well."""
        aim = place + self.random.normal(0, [error, error, error / 2])
        joints = reach(self.arm.model, self.target, aim, GRASP_POINT, self.target[4] if roll is None else roll)
        yield from self.glide(np.append(joints, self.target[5] if grip is None else grip), seconds)

    def set_gripper(self, grip: float) -> Actions:
        yield from self.glide(np.append(self.target[:5], grip + self.random.uniform(-5, 5)), 0.35)

    def guide(self, block: np.ndarray, place: np.ndarray, seconds: float, error: float) -> Actions:
        """Move so that the held block, and not the hand, arrives. That allows for the grasp and for the arm's sag."""
        commanded = mujoco.MjData(self.arm.model)
        commanded.qpos[:6] = self.arm.data.ctrl
        mujoco.mj_kinematics(self.arm.model, commanded)
        yield from self.move(place + (grasp_point(commanded) - block[:3]).clip(-0.02, 0.02), seconds, error)

    # Steps of a chore

    @property
    def hand(self) -> np.ndarray:
        return grasp_point(self.arm.data)

    def holds(self, block: np.ndarray) -> bool:
        return bool(np.linalg.norm(self.hand - block[:3]) < 0.02 and self.arm.joints[5] < RELEASED)

    def pick_up(self, block: np.ndarray) -> Actions:
        random = self.random
        for _ in range(MOST_GRASPS):
            if self.holds(block):
                break
            if self.hand[2] < 0.05:
                yield from self.set_gripper(OPEN)
                yield from self.move(np.append(self.hand[:2], 0.07), 0.4, 0)
            roll = STRAIGHT_ROLL + np.degrees(self.arm.turn_of(block)) + random.normal(0, 4)
            grasp_height = 0.03 if random.random() < SHORT_GRASP_CHANCE else 0
            yield from self.move(
                above(block, random.uniform(0.06, 0.09)), 1, 0.012, OPEN + random.uniform(-5, 10), roll
            )
            yield from self.move(above(block, 0.04), 0.45, 0.002)
            yield from self.move(above(block, grasp_height), 0.45, 0.0015)
            yield from self.set_gripper(SHUT)
            yield from self.move(above(self.hand, random.uniform(0.04, 0.07)), 0.5, 0.004)

    def carry(self, block: np.ndarray, place: np.ndarray, error: float) -> Actions:
        roll = STRAIGHT_ROLL + self.random.normal(0, 8)
        yield from self.move(above(place, self.random.uniform(0.05, 0.07)), 1, 0.012, roll=roll)
        yield from self.guide(block, above(place, 0.035), 0.45, error)
        yield from self.guide(block, place, 0.45, error / 2)

    def release(self) -> Actions:
        yield from self.set_gripper(OPEN - 8)
        yield from self.move(above(self.hand, 0.06), 0.45, 0.002)

    # The chores, under their tasks' names

    def place(self) -> Actions:
        [block] = self.arm.blocks
        yield from self.pick_up(block)
        yield from self.carry(block, above(self.arm.plate, HALF_BLOCK + 0.006), 0.005)
        yield from self.release()

    def stack(self) -> Actions:
        red, blue = self.arm.blocks
        yield from self.pick_up(red)
        yield from self.carry(red, above(blue, 2 * HALF_BLOCK + 0.003), 0.002)
        yield from self.release()

    def insert(self) -> Actions:
        [peg], socket = self.arm.blocks, self.arm.plate
        yield from self.pick_up(peg)
        yield from self.carry(peg, above(socket, HALF_BLOCK + 0.016), 0.002)
        yield from self.guide(peg, above(socket, HALF_BLOCK + 0.004), 0.5, 0.0005)
        yield from self.release()

    def tidy(self) -> Actions:
        angles = np.radians([60, 180, 300])
        spots = self.arm.plate + 0.04 * np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1)
        for number, spot in zip(self.random.permutation(3), spots, strict=True):
            block = self.arm.blocks[number]
            yield from self.pick_up(block)
            yield from self.carry(block, above(spot, HALF_BLOCK + 0.008), 0.003)
            yield from self.release()

    def dip(self) -> Actions:
        [block], plate = self.arm.blocks, self.arm.plate
        yield from self.pick_up(block)
        yield from self.move(above(plate, 0.075), 1, 0.008, roll=STRAIGHT_ROLL)
        for _ in range(self.arm.n_dips):
            yield from self.move(above(plate, HALF_BLOCK + 0.006), 0.6, 0.003)
            yield from self.move(above(plate, 0.075), 0.6, 0.005)
        yield from self.carry(block, above(plate - [0, 0.09, 0], HALF_BLOCK + 0.004), 0.005)
        yield from self.release()

    def put_back(self) -> Actions:
        [block], plate = self.arm.blocks, self.arm.plate
        yield from self.pick_up(block)
        yield from self.carry(block, above(plate, HALF_BLOCK + 0.006), 0.005)
        yield from self.move(above(plate, 0.075), 0.5, 0.005)
        yield from self.carry(block, above(self.arm.first_place, 0.004), 0.003)
        yield from self.release()
