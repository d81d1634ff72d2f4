"""Everyday tasks for the SO-101 that need precision or memory. The blocks are 3 cm wide and lie at random angles."""

import functools
import itertools
from typing import Any, ClassVar

import mujoco
import numpy as np
from numpy.typing import NDArray

from vqtrain.evaluation.arms.so101_scene import (
    BOX,
    COLOURS,
    CYLINDER,
    JOINTS,
    TOUCHES_ALL,
    SO101Arm,
    add_block,
    add_plate,
    empty_table,
)

Vector = NDArray[np.float64]

HALF_BLOCK = 0.015
HOME = np.array([0, -60, 30, 80, -90, 5.0])
# The gripper has let go of a block above this reading.
RELEASED = 35

_PAN_AXIS_X = 0.039
_BLOCK_AREA = [0.14, -0.15], [0.25, 0]
_PLATE_AREA = [0.16, 0.08], [0.22, 0.13]
_LEAST_BLOCK_DISTANCE = 0.08
_LARGEST_TURN = 0.6  # radians, from facing the arm
_RESTING_SPEED = 0.03  # metres a second
_ON_THE_TABLE = HALF_BLOCK + 0.001


def bearing(place: Vector) -> float:
    """The direction from the arm's first joint to `place`, in radians."""
    return float(np.arctan2(place[1], place[0] - _PAN_AXIS_X))


class Place(SO101Arm):
    """Put the block on the plate. Each other chore changes the objects, or what counts as done."""

    colours: ClassVar = ["red"]
    plate_radius: ClassVar = 0.04

    def __init__(self, task: str, **options: Any) -> None:
        super().__init__(task, self._scene(), **options)

    @classmethod
    @functools.cache
    def _scene(cls) -> mujoco.MjModel:
        spec = empty_table(grip_torque=1.5, mesh_grid=0.004)
        # With one contact point for each pair of shapes, a stacked block never comes to rest.
        if hasattr(mujoco.mjtEnableBit, "mjENBL_MULTICCD"):  # It is the default in newer versions.
            spec.option.enableflags |= mujoco.mjtEnableBit.mjENBL_MULTICCD
        cls.add_objects(spec)
        return spec.compile()

    @classmethod
    def add_objects(cls, spec: mujoco.MjSpec) -> None:
        add_plate(spec, cls.plate_radius)
        for colour in cls.colours:
            add_block(spec, colour, HALF_BLOCK)

    def numbers(self) -> dict[str, NDArray[Any]]:
        turns = [self.turn_of(block) for block in self.blocks]
        return {
            "agent_pos": self.joints,
            "environment_state": np.append(self.blocks, self.plate),
            "objects": np.concatenate([self.blocks[:, :3].ravel(), turns, self.plate[:2]]),
        }

    def turn_of(self, block: Vector) -> float:
        """The smallest turn, in radians, between one of the block's faces and the direction to the arm."""
        turn = 2 * np.arctan2(block[6], block[3]) - bearing(block)
        return float(turn - np.pi / 2 * np.round(turn / (np.pi / 2)))

    def set_up(self, seed: int | None) -> None:
        random = self.np_random
        self.start_at(HOME + random.uniform(-4, 4, len(JOINTS)))
        self.plate[:2] = random.uniform(*_PLATE_AREA)
        for block, place in zip(self.blocks, self._places_apart(), strict=True):
            half_angle = (bearing(place) + random.uniform(-_LARGEST_TURN, _LARGEST_TURN)) / 2
            block[:] = *place, HALF_BLOCK, np.cos(half_angle), 0, 0, np.sin(half_angle)
        mujoco.mj_forward(self.model, self.data)
        self.first_place = self.blocks[0, :3].copy()
        self.n_touches = 0  # of the first block on the plate
        self._is_touching = False

    def _places_apart(self) -> Vector:
        while True:
            places = self.np_random.uniform(*_BLOCK_AREA, (len(self.blocks), 2))
            pairs = itertools.combinations(places, 2)
            if all(np.linalg.norm(first - second) > _LEAST_BLOCK_DISTANCE for first, second in pairs):
                return places

    def step(self, action: NDArray[np.float32]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.drive(action)
        self._count_touches()
        if outcome := self.fatal_mistake():
            return self.observe(), 0, True, False, {"is_success": False, "outcome": outcome}
        block_speeds = np.abs(self.data.qvel[len(JOINTS) :].reshape(-1, 6)[:, :3])
        is_success = bool(self.is_done() and self.joints[-1] > RELEASED and block_speeds.max() < _RESTING_SPEED)
        return self.observe(), float(is_success), is_success, False, {"is_success": is_success}

    def _count_touches(self) -> None:
        """A touch ends only when the block is well above the plate, so that a bounce is not a second one."""
        block = self.blocks[0]
        if self._is_touching:
            self._is_touching = block[2] < 3 * HALF_BLOCK
        elif self.is_on_plate(block, highest=2 * HALF_BLOCK):
            self._is_touching = True
            self.n_touches += 1

    def is_on_plate(self, block: Vector, highest: float = 1.5 * HALF_BLOCK) -> bool:
        return _is_over(block, self.plate, self.plate_radius) and block[2] < highest

    def is_done(self) -> bool:
        return self.is_on_plate(self.blocks[0])

    def fatal_mistake(self) -> str | None:
        return None


class Stack(Place):
    """Put the red block on the blue one."""

    colours: ClassVar = ["red", "blue"]

    def is_done(self) -> bool:
        red, blue = self.blocks
        return _is_over(red, blue, HALF_BLOCK) and abs(red[2] - blue[2] - 2 * HALF_BLOCK) < 0.002


class Insert(Place):
    """Put a round peg in a socket, which stands where the plate would."""

    clearance: ClassVar = 0.003

    @classmethod
    def add_objects(cls, spec: mujoco.MjSpec) -> None:
        socket = spec.worldbody.add_body(name="plate", mocap=True)
        half_wall = [0.004, 0.007, 0.005]
        radius = HALF_BLOCK + cls.clearance + half_wall[0]
        for angle in np.linspace(0, 2 * np.pi, 12, endpoint=False):
            place = [radius * np.cos(angle), radius * np.sin(angle), half_wall[2]]
            turn = [np.cos(angle / 2), 0, 0, np.sin(angle / 2)]
            socket.add_geom(type=BOX, size=half_wall, pos=place, quat=turn, rgba=COLOURS["white"], **TOUCHES_ALL)
        add_block(spec, "red", HALF_BLOCK, CYLINDER)

    def turn_of(self, block: Vector) -> float:
        return 0.0

    def is_done(self) -> bool:
        peg = self.blocks[0]
        return _is_over(peg, self.plate, 2 * self.clearance) and peg[2] < _ON_THE_TABLE


class Tidy(Place):
    """Put three blocks on a tray, in any order. One may lie on another."""

    colours: ClassVar = ["red", "blue", "green"]
    plate_radius: ClassVar = 0.065

    def is_done(self) -> bool:
        return all(self.is_on_plate(block, highest=3.5 * HALF_BLOCK) for block in self.blocks)


class Dip(Place):
    """Touch the plate with the block three times, then put the block down beside it."""

    n_dips: ClassVar = 3

    def is_done(self) -> bool:
        block = self.blocks[0]
        return self.n_touches > 0 and block[2] < _ON_THE_TABLE and not self.is_on_plate(block)

    def fatal_mistake(self) -> str | None:
        return f"dipped {self.n_touches} times" if self.is_done() and self.n_touches != self.n_dips else None


class PutBack(Place):
    """Touch the plate with the block, then put the block back where it was."""

    def is_done(self) -> bool:
        block = self.blocks[0]
        return self.n_touches > 0 and _is_over(block, self.first_place, 0.025) and block[2] < _ON_THE_TABLE


def _is_over(first: Vector, second: Vector, radius: float) -> bool:
    return bool(np.linalg.norm(first[:2] - second[:2]) < radius)
