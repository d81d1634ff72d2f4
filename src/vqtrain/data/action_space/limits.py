"""How fast and how far the demonstrations moved each joint."""

from dataclasses import replace

import numpy as np

from vqtrain.data.action_space.columns import Signals
from vqtrain.runtime.action_space import ActionSpace, Joint

# Not the maximum, because one glitch would then raise the limit.
_STEP_QUANTILE = 0.999


def with_limits(space: ActionSpace, actions: Signals, state: Signals, fps: float) -> ActionSpace:
    timesteps = actions.timesteps_with(1)
    values = actions.values
    if not len(timesteps):
        return space
    # A median over three timesteps removes a single glitch without slowing real movements.
    smooth = values.copy()
    middles = actions.timesteps_with(2) + 1
    smooth[middles] = np.median([space.short_way(values[middles + n], values[middles]) for n in (-1, 0, 1)], axis=0)
    steps = np.abs(space.short_way(smooth[timesteps + 1], smooth[timesteps]) - smooth[timesteps])
    poses = space.short_way(space.pose(state.values[timesteps + 1], values[timesteps]), values[timesteps])
    lags = np.abs(poses - values[timesteps]).max(axis=0)
    largest = {
        action: float(np.quantile(moves[moves > 0], _STEP_QUANTILE))
        for action, moves in enumerate(steps.T)
        if space.joints[action].kind == "position" and moves.any()
    }
    endless = {column for rotation in space.state_rotations if rotation.is_endless for column in rotation.columns}

    def limited(action: int, joint: Joint) -> Joint:
        if joint.kind == "position":
            # A joint that never moved may still have to reach its position. It gets the slowest joint's limit.
            step = largest.get(action, min(largest.values(), default=None))
            return replace(joint, largest_step=step, largest_lag=None if joint.state is None else float(lags[action]))
        if joint.kind != "velocity" or joint.state is None or joint.state in endless:
            return joint
        readings = state.values[:, joint.state]
        travel = np.cumsum(np.append(0, joint.gain * values[:, action]))
        low = float(readings.min())
        high = float(readings.max())
        overrun = 0.0
        # Pressing on the table asks for a move that never happens, and must stay allowed.
        for n_steps in np.geomspace(1, max(1, fps), 6, dtype=int).tolist():
            starts = actions.timesteps_with(n_steps - 1)
            ends = readings[starts] + travel[starts + n_steps] - travel[starts]
            overrun = max(overrun, float(np.maximum(ends - high, low - ends).max(initial=0)))
        return replace(joint, poses=[low, high], overrun=overrun)

    return replace(space, joints=[limited(*pair) for pair in enumerate(space.joints)])


def widened(new: Joint, known: Joint) -> Joint:
    """`new`, with limits that also cover a policy's earlier data."""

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
