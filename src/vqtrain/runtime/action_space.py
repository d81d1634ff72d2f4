"""What each action column means, and the conversion between the dataset's values and the policy's encoding."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .rotations import Rotation, Values, nearest_representation

Kind = Literal["position", "velocity", "switch", "plain"]


@dataclass(frozen=True)
class Joint:
    """One column of an action. This class is for a column of no known kind, and the classes below for the others.

    `commands` and `readings` are the values of this column and of the state column that it drives, over time.
    """

    kind: Kind = "plain"
    state: int | None = None  # the state column that it drives
    # In one control step, that column moves by the gain times a velocity, or times its gap to a target position.
    gain: float = 1.0
    levels: list[float] = field(default_factory=list)  # the allowed values of a discrete column

    # For a position: the target that holds the joint still is `scale * reading + offset`.
    scale: float = 1.0
    offset: float = 0.0
    largest_step: float | None = None  # in one control step
    largest_lag: float | None = None  # how far the joint lags behind its last target

    # For a velocity: the range of demonstrated readings, and how far past it one second of demonstrated actions led.
    poses: list[float] = field(default_factory=list)
    overrun: float = 0.0

    def target_readings(self, commands: Values, readings: Values) -> Values:
        """Where the joint is meant to be at each timestep."""
        return readings

    def commanded_path(self, commands: Values, start: float) -> Values:
        """Where the commands would lead a joint that follows them exactly, from the reading `start`."""
        return np.full_like(commands, start)

    def executed(self, readings: Values) -> Values:
        """What the joint did, in the commands' units."""
        return readings

    def tracking_errors(self, commands: Values, readings: Values) -> Values:
        """By how much each move falls short of its command, in the readings' units. It has one value fewer."""
        return np.zeros_like(readings[1:])

    def recovery_gain(self, share: float, n_steps: int) -> float:
        """The change of each command that undoes `share` of a unit displacement within `n_steps`."""
        return 0.0


@dataclass(frozen=True)
class Position(Joint):
    """A target that the joint moves to. It undoes a displacement without any change."""

    kind: Kind = "position"

    def target_readings(self, commands: Values, readings: Values) -> Values:
        return self.commanded_path(commands, 0)

    def commanded_path(self, commands: Values, start: float) -> Values:
        return (commands - self.offset) / self.scale

    def executed(self, readings: Values) -> Values:
        return self.scale * readings + self.offset

    def tracking_errors(self, commands: Values, readings: Values) -> Values:
        return self.target_readings(commands, readings)[:-1] - readings[1:]


@dataclass(frozen=True)
class Velocity(Joint):
    """A move in each control step. With `levels`, it comes from keys."""

    kind: Kind = "velocity"

    def commanded_path(self, commands: Values, start: float) -> Values:
        return np.asarray(start + (self.gain * commands).cumsum())

    def executed(self, readings: Values) -> Values:
        return np.diff(readings) / self.gain

    def tracking_errors(self, commands: Values, readings: Values) -> Values:
        return self.gain * commands[:-1] - np.diff(readings)

    def recovery_gain(self, share: float, n_steps: int) -> float:
        return 0.0 if self.levels else -share / (self.gain * n_steps)


@dataclass(frozen=True)
class Switch(Joint):
    """One of a few `levels`, such as a gripper's open and closed."""

    kind: Kind = "switch"


JOINT_CLASSES: dict[str, type[Joint]] = {joint.kind: joint for joint in (Joint, Position, Velocity, Switch)}


def joint_from_json(fields: dict[str, Any]) -> Joint:
    return JOINT_CLASSES[fields.get("kind", Joint.kind)](**fields)


@dataclass(frozen=True)
class ForceSensor:
    """State columns whose zero drifts. It is measured again at the start of each episode."""

    columns: list[int]
    usual_start: list[float]
    largest_drift: float  # A first reading that is further from the usual one shows a contact, and is not a zero.


@dataclass(frozen=True)
class ActionSpace:
    joints: list[Joint] = field(default_factory=list)
    rotations: list[Rotation] = field(default_factory=list)
    state_rotations: list[Rotation] = field(default_factory=list)
    force_sensors: list[ForceSensor] = field(default_factory=list)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "ActionSpace":
        rotations = [Rotation(**fields) for fields in content["rotations"]]
        state_rotations = [Rotation(**fields) for fields in content["state_rotations"]]
        joints = list(map(joint_from_json, content["joints"]))
        return cls(
            joints, rotations, state_rotations, [ForceSensor(**fields) for fields in content.get("force_sensors", [])]
        )

    def force_offsets(self, first_state: Values) -> Values:
        """What to subtract from every state (..., S) of an episode that began with `first_state`."""
        offsets = np.zeros_like(first_state)
        for sensor in self.force_sensors:
            drift = first_state[..., sensor.columns] - sensor.usual_start
            offsets[..., sensor.columns] = drift * (np.abs(drift).max(axis=-1, keepdims=True) <= sensor.largest_drift)
        return offsets

    @functools.cached_property
    def drives(self) -> dict[int, int]:
        """Maps an action column to the state column that it moves."""
        return {action: joint.state for action, joint in enumerate(self.joints) if joint.state is not None}

    def mask(self, kind: Kind) -> NDArray[np.bool_]:
        return np.array([joint.kind == kind for joint in self.joints], bool)

    @functools.cached_property
    def is_followed(self) -> NDArray[np.bool_]:
        """Per column, whether it is a position that a state column measures."""
        return np.array([joint.kind == "position" and joint.state is not None for joint in self.joints], bool)

    def arm_joints(self, grippers: list[int]) -> dict[int, int]:
        """`drives` without the grippers, and without endlessly rotating joints, whose pose has no unique value."""
        endless = {column for rotation in self.state_rotations if rotation.is_endless for column in rotation.columns}
        return {
            action: state for action, state in self.drives.items() if action not in grippers and state not in endless
        }

    def encode(self, actions: Values) -> Values:
        return nearest_representation(self.rotations, actions)

    def encode_state(self, state: Values) -> Values:
        return nearest_representation(self.state_rotations, state)

    def decode(self, actions: Values) -> Values:
        """Convert to the dataset's rotation representation, and round each switch to one of its values."""
        actions = self.snapped(actions)
        for rotation in self.rotations:
            actions[..., rotation.columns] = rotation.as_recorded(actions[..., rotation.columns])
        return actions

    def decode_state(self, state: Values) -> Values:
        state = state.copy()
        for rotation in self.state_rotations:
            state[..., rotation.columns] = rotation.as_recorded(state[..., rotation.columns])
        return state

    def snapped(self, actions: Values) -> Values:
        actions = actions.copy()
        for column, joint in enumerate(self.joints):
            if joint.levels:
                actions[..., column] = np.take(
                    joint.levels, np.abs(actions[..., column, None] - joint.levels).argmin(-1)
                )
        return actions

    def short_way(self, actions: Values, start: Values) -> Values:
        """Encoded `actions`, with endless rotations represented so that they take the short way from `start`."""
        return nearest_representation([rotation for rotation in self.rotations if rotation.is_endless], actions, start)

    def readings(self, state: Values) -> Values:
        """(..., S) to (..., A): the state column that each action drives, or 0."""
        readings = np.zeros((*state.shape[:-1], len(self.joints)), np.float32)
        readings[..., list(self.drives)] = state[..., list(self.drives.values())]
        return readings

    def pose(self, state: Values, otherwise: Values) -> Values:
        """The positions (..., A) that hold the robot at an encoded `state`, and `otherwise` in the other columns."""
        scales, offsets = np.array([(joint.scale, joint.offset) for joint in self.joints], np.float32).T
        return np.where(self.is_followed, scales * self.readings(state) + offsets, otherwise)
