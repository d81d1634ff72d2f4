"""How fast and how far the demonstrations moved each joint."""

from dataclasses import replace

import numpy as np

from vqtrain.data.meaning.columns import Signals
from vqtrain.portable.action_space import ActionSpace, Joint

# Not the very largest step, or one glitch would lift the limit.
_STEP_QUANTILE = 0.999


def with_limits(space: ActionSpace, actions: Signals, state: Signals, fps: float) -> ActionSpace:
    rows, values = actions.rows_with(1), actions.values
    if not len(rows):
        return space
    # The median of each three rows takes out a lone glitch, and leaves a movement as fast as it was.
    smooth, middles = values.copy(), actions.rows_with(2) + 1
    smooth[middles] = np.median([space.short_way(values[middles + n], values[middles]) for n in (-1, 0, 1)], axis=0)
    steps = np.abs(space.short_way(smooth[rows + 1], smooth[rows]) - smooth[rows])
    poses = space.short_way(space.pose(state.values[rows + 1], values[rows]), values[rows])
    lags = np.abs(poses - values[rows]).max(axis=0)
    largest = {
        action: float(np.quantile(moves[moves > 0], _STEP_QUANTILE))
        for action, moves in enumerate(steps.T)
        if space.joints[action].kind == "position" and moves.any()
    }
    endless = {column for rotation in space.state_rotations if rotation.is_endless for column in rotation.columns}

    def limited(action: int, joint: Joint) -> Joint:
        if joint.kind == "position":
            # A joint that never moved may have to be brought to its place, as slowly as the slowest of the others.
            step = largest.get(action, min(largest.values(), default=None))
            return replace(joint, largest_step=step, largest_lag=None if joint.state is None else float(lags[action]))
        if joint.kind != "velocity" or joint.state is None or joint.state in endless:
            return joint
        readings, ways = state.values[:, joint.state], np.cumsum(np.append(0, joint.gain * values[:, action]))
        low, high, overrun = float(readings.min()), float(readings.max()), 0.0
        # Pressing on the table asks for a move that never happens, and must stay allowed.
        for n_ticks in np.geomspace(1, max(1, fps), 6, dtype=int).tolist():
            starts = actions.rows_with(n_ticks - 1)
            ends = readings[starts] + ways[starts + n_ticks] - ways[starts]
            overrun = max(overrun, float(np.maximum(ends - high, low - ends).max(initial=0)))
        return replace(joint, poses=[low, high], overrun=overrun)

    return replace(space, joints=[limited(*pair) for pair in enumerate(space.joints)])


def widened(new: Joint, known: Joint) -> Joint:
    """`new`, allowing all that a policy's earlier data did."""

    def larger(first: float | None, second: float | None) -> float | None:
        return max((value for value in (first, second) if value is not None), default=None)

    poses = new.poses + known.poses
    return replace(
        new,
        largest_step=larger(new.largest_step, known.largest_step),
        largest_lag=larger(new.largest_lag, known.largest_lag),
        poses=poses and [min(poses), max(poses)],
        overrun=max(new.overrun, known.overrun),
    )
