"""Finding angles that wrap, quaternions and rotation vectors."""

from dataclasses import replace

import numpy as np

from vqtrain.data.action_space.columns import Signals
from vqtrain.errors import UsageError
from vqtrain.runtime.rotations import Rotation, Values

# One turn in radians, in LeRobot's range of -100 to 100, in degrees, and in a 12-bit encoder's ticks.
_TURNS = (2 * np.pi, 200.0, 360.0, 4096.0)
_ANGLES = r"roll|pitch|yaw|r[xyz]|euler|theta|angle"
_NO_ANGLES = r"[xyz]|gripper|vel|velocity|qvel|effort"
# How close to the wrap a column must come, as a share of a turn. The key is whether it is named like an angle.
_NEAR_THE_WRAP = {True: 0.05, False: 0.005}


def find_rotations(signals: Signals, known: list[Rotation]) -> list[Rotation]:
    """The `known` rotations, followed by those found in the other columns."""
    found = list(known)

    def free(width: int, kind: str) -> list[list[int]]:
        taken = {column for rotation in found for column in rotation.columns}
        taken |= {column for column, given in signals.forced.items() if given not in (kind, "position")}
        windows = (list(range(first, first + width)) for first in range(len(signals.names) - width + 1))
        return [
            window
            for window in windows
            if taken.isdisjoint(window) and signals.owners[window[0]] == signals.owners[window[-1]]
        ]

    for kind, width, find in (("quaternion", 4, _quaternion), ("rotvec", 3, _rotvec)):
        # Best fit first, since a window that is one column off may nearly fit too.
        while fits := [fit for window in free(width, kind) if (fit := find(signals, window))]:
            found.append(min(fits, key=lambda fit: fit[0])[1])
    found += [angle for window in free(1, "angle") if (angle := _angle(signals, window[0]))]
    kinds = {column: rotation.kind for rotation in found for column in rotation.columns}
    for column, given in signals.forced.items():
        if given in ("quaternion", "rotvec") and kinds.get(column) != given:
            raise UsageError(
                f"--policy.action_kinds calls {signals.names[column]} a {given}. Name all its columns, which must be "
                "next to each other: four of length 1 for a quaternion, or three for a rotation vector."
            )
    return [_with_reach(signals, rotation) for rotation in found]


def _is_forced(signals: Signals, columns: list[int], kind: str) -> bool:
    return all(signals.forced.get(column) == kind for column in columns)


def _steps(signals: Signals, values: Values) -> Values:
    timesteps = signals.timesteps_with(1)
    return np.asarray(np.linalg.norm(values[timesteps + 1] - values[timesteps], axis=1))


def _with_reach(signals: Signals, rotation: Rotation) -> Rotation:
    centred = rotation.nearest(signals.values[:, rotation.columns], np.array(rotation.centre))
    jump = 1.5 if rotation.kind == "quaternion" else rotation.turn / 2
    return replace(rotation, is_endless=rotation.is_endless or bool((_steps(signals, centred) > jump).any()))


def _angle(signals: Signals, column: int) -> Rotation | None:
    values = signals.values[:, column]
    is_forced = _is_forced(signals, [column], "angle")
    if not is_forced and (signals.levels(column) or signals.is_named(column, _NO_ANGLES)):
        return None
    steps = _steps(signals, values[:, None])
    distinct = np.unique(values)
    for turn in _TURNS:
        start = 0.0 if values.min() >= 0 and values.max() > turn / 2 * 1.001 else -turn / 2
        if values.min() < start - 0.001 * turn or values.max() > start + 1.001 * turn:
            continue
        gaps = np.diff(distinct, append=distinct[0] + turn)  # The last gap spans the wrap.
        n_jumps = np.count_nonzero(steps > 0.85 * turn)
        # An angle either jumps by a whole turn or barely moves. Or whole episodes are on opposite sides of the wrap.
        is_split = gaps[-1] < 0.05 * turn and gaps.max() > turn / 4
        is_named = is_forced or signals.is_named(column, _ANGLES)
        # A lift or a slide that is sent from end to end jumps too, but it does not pass through the wrap.
        is_shown = _crosses_smoothly(signals, values, turn) if n_jumps else is_split and turn != 200
        may_wrap = is_shown or (is_named and bool(n_jumps or is_split))
        wraps = bool(may_wrap and n_jumps == np.count_nonzero(steps > turn / 4))
        margin = min(start + turn - values.max(), values.min() - start if start else np.inf)
        is_near = margin < _NEAR_THE_WRAP[is_named] * turn
        if wraps or (turn != 200 and (is_near or is_forced)):
            widest = gaps.argmax() if wraps else -1
            centre = distinct[widest] + gaps[widest] / 2 - turn / 2
            return Rotation("angle", [column], [float(centre)], turn, start, wraps=wraps or is_forced)
    if is_forced:
        raise UsageError(
            f"--policy.action_kinds calls {signals.names[column]} an angle, but it covers more than one full turn."
        )
    return None


def _crosses_smoothly(signals: Signals, values: Values, turn: float) -> bool:
    """Whether its jumps, measured the short way round, are similar to the steps just before and after them."""
    timesteps = signals.timesteps_with(1)
    steps = values[timesteps + 1] - values[timesteps]
    is_jump = np.abs(steps) > 0.85 * turn
    short = np.abs(steps - turn * np.round(steps / turn))
    neighbours = np.maximum(np.roll(short, 1), np.roll(short, -1))
    return bool(short[is_jump].mean() < 3 * neighbours[is_jump].mean())


def _main_axis(values: Values) -> Values:
    """The principal axis, which ignores the vectors' signs. It points the same way as most of them."""
    axis = np.linalg.eigh(values.T @ values)[1][:, -1]
    return np.asarray(axis * (1 if np.median(values @ axis) >= 0 else -1))


def _quaternion(signals: Signals, columns: list[int]) -> tuple[float, Rotation] | None:
    values = signals.values[:, columns]
    if (error := np.abs(np.linalg.norm(values, axis=1) - 1).max()) > 0.02 or any(map(signals.levels, columns)):
        return None
    centre = _main_axis(values)
    is_named = all(signals.is_named(column, r"q_?[wxyz]|quat|quaternion") for column in columns)
    is_clustered = np.abs(values @ centre).min() > 0.7
    flips = (values @ centre).min() < 0
    # A unit vector next to an idle column has length 1 too, but changing its sign would change its meaning.
    is_certain = is_named or _is_forced(signals, columns, "quaternion") or (_steps(signals, values) > 1.9).any()
    is_likely = is_clustered and np.count_nonzero(np.ptp(values, axis=0)) > 1
    if not (is_certain or is_likely):
        return None
    signs = [index for index, component in enumerate(values.T) if flips and component.min() >= 0 < component.max()]
    return error - is_named, Rotation("quaternion", columns, centre.tolist(), positive=signs[0] if signs else None)


def _rotvec(signals: Signals, columns: list[int]) -> tuple[float, Rotation] | None:
    values = signals.values[:, columns]
    lengths = np.linalg.norm(values, axis=1)
    turn = 2 * np.pi if lengths.max() < 4 else 360.0
    is_forced = _is_forced(signals, columns, "rotvec")
    if not is_forced and (not 0.45 * turn < lengths.max() < 0.5001 * turn or any(map(signals.levels, columns))):
        return None
    far = values[lengths > 0.8 * lengths.max()]
    centre = _main_axis(far) * np.median(lengths)
    # Near half a turn, the vector flips to its negative, so all three columns change sign at once.
    timesteps = signals.timesteps_with(1)
    jumps = timesteps[_steps(signals, values) > turn / 2]
    miss = np.linalg.norm(values[jumps] + values[jumps + 1], axis=1).mean() / turn if len(jumps) else 0
    flips = (far @ centre).min() < 0 and miss < 0.03 and (len(jumps) or lengths.min() > 0.4 * turn)
    is_named = all(signals.is_named(column, r"w[xyz]|rotvec|axis_?angle") for column in columns)
    # If one column dominates, this could just as well be an angle next to two small numbers.
    is_spread = np.abs(centre).max() < 0.99 * np.linalg.norm(centre)
    if not (is_forced or is_named or (flips and is_spread)):
        return None
    error = miss + np.ptp(np.linalg.norm(far, axis=1)) / turn - is_named
    return error, Rotation("rotvec", columns, centre.tolist(), turn)
