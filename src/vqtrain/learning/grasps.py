"""Finding the grippers, and the moments at which they grasp or release."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.runtime.column_stats import ColumnStats

_GRIPPER_NAMES = re.compile("grip|jaw|finger|claw", re.IGNORECASE)
# An arm with a gripper has at least this many action columns.
_MIN_COLUMNS = 4
# A gripper opens or closes when it reverses direction and travels this share of its usual range.
_SWING = 0.3
# The arm is at a grasp if it moves at under this share of its mean speed.
_SLOW = 0.5
# The share of a gripper's travel that happens while the arm is slow: 30% to 90% for people, and under 5% for scripts
# that grasp without stopping.
_MIN_SHARE_WHILE_SLOW = 0.2
# As a share of its range: a held object keeps a gripper at least this far from its command.
_BLOCKED = 0.02
_SHORTEST_HOLD_SECONDS = 0.5
_SPEED_SPAN = 2  # timesteps on each side


def possible_grippers(dataset: Dataset) -> list[int]:
    columns = _named_grippers(dataset) or _last_columns(dataset)
    return [column for column in columns if dataset.space.joints[column].kind != "velocity"]


def find_grippers(dataset: Dataset) -> list[int]:
    """The action columns that open or close in most demonstrations, while the arm stops for them.

    This excludes the last joint of an arm without a gripper. It also excludes scripts that grasp without stopping,
    where waypoints do not help. The result is empty if the state does not show the arm's pose.
    """
    candidates = possible_grippers(dataset)
    if not candidates or not dataset.space.arm_joints(candidates):
        return []
    is_slow = _relative_speeds(dataset, candidates) < _SLOW
    grippers = []
    for column in candidates:
        is_used = len(np.unique(dataset.episode_indices(_swings(dataset, column)))) > len(dataset.episodes) / 2
        steps = np.abs(np.diff(dataset.actions[:, column], prepend=0)) * ~dataset.is_first
        # Judged per episode, so that a few episodes with a chattering gripper do not dominate.
        slow_steps = steps * is_slow
        stops = [
            slow_steps[timesteps].sum() > _MIN_SHARE_WHILE_SLOW * steps[timesteps].sum()
            for timesteps in dataset.episodes.values()
        ]
        if is_used and np.mean(stops) > 0.5:
            grippers.append(column)
    return grippers


def grasps_and_releases(dataset: Dataset, grippers: list[int]) -> NDArray[np.int64]:
    """The timesteps, in order, at which a gripper grasps or releases.

    An opening before the first grasp does not count. It only prepares the gripper, and people do it anywhere.
    """
    found = [np.arange(0)]
    for column in grippers:
        swings = _swings(dataset, column)
        values = dataset.actions[:, column]
        is_opening = _opening_direction(dataset, column) * (values[swings] - values[swings - 1]) > 0
        stretches = dataset.stretch_indices(swings)
        is_first = np.diff(stretches, prepend=-1) > 0
        is_last = np.diff(stretches, append=-1) != 0
        found.append(swings[~(is_opening & is_first & ~is_last)])
    return np.unique(np.concatenate(found))


class Grasp(NamedTuple):
    timestep: int
    approach_start: int  # the timestep at which the gripper opened for it, or its stretch began
    state_column: int  # of the gripper's reading
    empty_reading: float  # what the reading would have been without the object


def successful_grasps(dataset: Dataset, grippers: list[int]) -> Iterator[Grasp]:
    """The grasps after which an object keeps the gripper's reading away from its command."""
    for column in grippers:
        joint = dataset.space.joints[column]
        commands = dataset.actions[:, column]
        reading = column if joint.state is None else joint.state
        if not (direction := _opening_direction(dataset, column)):
            continue
        readings = dataset.state[:, reading]
        swings = _swings(dataset, column)
        expected = commands if joint.scale == 1 else (commands - joint.offset) / joint.scale
        expected = expected.clip(readings.min(), readings.max())
        least = _BLOCKED * np.ptp(readings)
        is_steady = np.abs(readings - np.roll(readings, _SPEED_SPAN)) < least / 2
        is_blocked = is_steady & (direction * np.sign(joint.scale) * (readings - expected) > least)
        first, last = dataset.stretch_bounds(swings)
        starts = np.maximum(first, np.append(0, swings[:-1]))
        ends = np.minimum(last, np.append(swings[1:], len(commands)))
        for start, timestep, end in zip(starts.tolist(), swings.tolist(), ends.tolist(), strict=True):
            is_closing = direction * (commands[timestep] - commands[timestep - 1]) < 0
            holding = timestep + np.flatnonzero(is_blocked[timestep:end])
            if is_closing and len(holding) > _SHORTEST_HOLD_SECONDS * dataset.fps:
                yield Grasp(timestep, start, reading, float(np.median(expected[holding])))


def _opening_direction(dataset: Dataset, column: int) -> float:
    """1 or -1, or 0 if unknown. An object holds a gripper open, so its reading lies on that side of its command."""
    joint = dataset.space.joints[column]
    commands = dataset.actions[:, column]
    reading = column if joint.state is None else joint.state
    if joint.kind == "switch" or reading >= dataset.state.shape[1]:
        return 0
    least = _BLOCKED * np.ptp(commands)
    is_held = np.abs(commands - np.roll(commands, _SPEED_SPAN)) < least
    if not is_held.any():
        return 0
    # With equal units, ignore the fitted offset: after a long carry, it equals the gap that we are looking for.
    has_same_units = joint.kind == "position" and joint.scale == 1
    readings = dataset.state[:, reading] if has_same_units else joint.scale * dataset.state[:, reading] + joint.offset
    gaps = (readings - commands)[is_held]
    # Noise shows on both sides, and a held object on one.
    excess = float(np.quantile(gaps, [0.2, 0.8]).sum())
    # With other units, the reading must often agree with the command. Otherwise it measures something else.
    is_same_quantity = has_same_units or np.quantile(np.abs(gaps), 0.2) < least
    return float(np.sign(excess)) if is_same_quantity and abs(excess) > least else 0


def _named_grippers(dataset: Dataset) -> list[int]:
    names = [name for vector in dataset.action_vectors for name in vector.names]
    return [column for column, name in enumerate(names) if _GRIPPER_NAMES.search(name)]


def _last_columns(dataset: Dataset) -> list[int]:
    """By convention, a gripper comes last in its arm's columns."""
    width = dataset.actions.shape[1]
    if width % 2 == 0 and width >= 2 * _MIN_COLUMNS:
        return [width // 2 - 1, width - 1]
    return [width - 1] if width >= _MIN_COLUMNS else []


def _swings(dataset: Dataset, column: int) -> NDArray[np.int64]:
    """The timesteps at which a gripper opens or closes. No fixed threshold works, because objects differ in width."""
    values = dataset.actions[:, column]
    ranges = [span for timesteps in dataset.episodes.values() if (span := float(np.ptp(values[timesteps])))]
    travel = _SWING * np.median(ranges or [np.inf])
    timesteps = []
    lowest = highest = 0.0
    may_rise = may_fall = True
    for timestep, (value, is_first) in enumerate(zip(values.tolist(), dataset.is_first.tolist(), strict=True)):
        if is_first:
            lowest = highest = value
            may_rise = may_fall = True
        lowest = min(lowest, value)
        highest = max(highest, value)
        has_risen = may_rise and value > lowest + travel
        if has_risen or (may_fall and value < highest - travel):
            timesteps.append(timestep)
            lowest = highest = value
            may_rise = not has_risen
            may_fall = has_risen
    return np.array(timesteps, np.int64)


def _relative_speeds(dataset: Dataset, grippers: list[int]) -> NDArray[np.float64]:
    """The arm's speed at each timestep, as a multiple of its mean."""
    timesteps = np.arange(len(dataset.actions))
    joints = dataset.state[:, list(dataset.space.arm_joints(grippers).values())].astype(np.float64)
    first, last = dataset.stretch_bounds(timesteps)
    before = (timesteps - _SPEED_SPAN).clip(first, last)
    after = (timesteps + _SPEED_SPAN).clip(first, last)
    moves = joints[after] - joints[before]
    speeds = np.linalg.norm(moves / ColumnStats(joints).scales(), axis=1)
    return np.asarray(speeds / (speeds.mean() + 1e-12))
