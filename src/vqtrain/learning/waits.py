"""Finds where a person waits or hesitates in mid-task. A policy that imitates hesitation stalls.

Such a part keeps its path, but only as many timesteps as that path takes at the dataset's mean speed.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.learning.cues import are_timed, shows_a_change
from vqtrain.learning.taps import is_tapped
from vqtrain.learning.tremor import movement_scale, tremor_reach

_SHORTEST_SECONDS = 0.4
_MIN_TIMESTEPS = 4
# A wait is slower than this share of the mean speed. A joystick's small moves are taps between stops, and a policy
# stalls in those stops. Under position control, a person moves slowly to be precise, and that must be kept.
_SLOW_VELOCITIES = 0.3
_SLOW_POSITIONS = 0.1
# A move is smooth if its speed changes by less than this share from one part to the next, in the mean square.
_MAX_UNEVENNESS = 0.3
_ROUNDING = 1e-4
# Taps of a key are smooth on average too, so among taps only an even speed counts.
_MAX_UNEVENNESS_OF_TAPS = 0.03
# Smoothness is judged only among parts that are at most this many times as fast as a wait.
_STILL_SLOW = 3
# After a switch, such as a gripper that the state does not show, this much of a wait is kept for it to take effect.
_SETTLING_SECONDS = 0.3


class _Motion(NamedTuple):
    """The actions other than velocities, then the state, each in its own scale."""

    path: NDArray[np.float64]  # (timesteps, D)
    tremor: NDArray[np.float64]  # (D,)
    mean_pace: float  # the mean distance per timestep
    velocities: list[int]  # the action columns that are left out
    waits: list[range]


def _span(dataset: Dataset) -> int:
    return max(_MIN_TIMESTEPS, round(_SHORTEST_SECONDS * dataset.fps))


def _find_waits(dataset: Dataset) -> _Motion | None:
    drives = dataset.space.drives
    span = _span(dataset)
    stretches = [timesteps for episode in dataset.episodes for timesteps in dataset.stretches(episode)]
    firsts = np.concatenate([np.arange(timesteps.start, timesteps.stop - span) for timesteps in stretches])
    # If no state follows the actions, a steady velocity would look like a wait.
    if not (drives and len(firsts)):
        return None
    velocities = [action for action in drives if dataset.space.joints[action].kind == "velocity"]
    values = np.hstack([np.delete(dataset.actions, velocities, axis=1), commanded_state(dataset)])
    reach = _tremor_reach(dataset, velocities)
    scale = movement_scale(values, reach)
    path = values / scale
    tremor = reach / scale
    paces = _beyond_tremor(path[firsts + span] - path[firsts], tremor) / span

    slow = _SLOW_VELOCITIES if 2 * len(velocities) > len(drives) else _SLOW_POSITIONS
    slow_firsts = firsts[paces < slow * paces.mean()]
    most_unevenness = _MAX_UNEVENNESS_OF_TAPS if is_tapped(dataset, 2 * span) else _MAX_UNEVENNESS
    is_smooth = _is_smooth_motion(path, slow_firsts, span, _STILL_SLOW * slow * paces.mean(), most_unevenness)
    # The second timestep is an edge too, since the first may be left over from the episode before.
    edges = {timestep for timesteps in stretches for timestep in (*timesteps[:2], timesteps[-1])}
    return _Motion(path, tremor, float(paces.mean()), velocities, _joined(slow_firsts[~is_smooth], span, edges))


def has_timed_waits(dataset: Dataset) -> bool:
    motion = _find_waits(dataset)
    return motion is not None and bool(are_timed(dataset, motion.waits, motion.path).any())


def without_waits(dataset: Dataset, keeps_timed: bool = True) -> Dataset:
    """The same episodes with their waits cut out. Waits before or after the task, and those with a cue, are kept.

    Only a policy with a memory can learn a wait that always lasts the same time, so only it should set `keeps_timed`.
    """
    if (motion := _find_waits(dataset)) is None:
        return dataset
    path, tremor, mean_pace, velocities, waits = motion
    drives = dataset.space.drives
    first_state = dataset.actions.shape[1] - len(velocities)
    # Dropped velocities are added to a kept one. Their full path counts, or the sum could exceed every recorded step.
    tremor_of_positions = tremor.copy()
    tremor_of_positions[[first_state + drives[action] for action in velocities]] = 0
    is_object = np.arange(path.shape[1]) >= first_state
    is_object[[first_state + column for column in drives.values()]] = False
    switches = dataset.actions[:, dataset.space.mask("switch")]
    is_kept = np.ones(len(path), bool)
    for wait, is_timed in zip(waits, are_timed(dataset, waits, path) & keeps_timed, strict=True):
        is_arm_still = _beyond_tremor(path[wait] - path[wait].mean(axis=0), tremor).max() < mean_pace
        last_move = path[wait.stop] - path[wait.stop - 1]
        ends_on_a_signal = _beyond_tremor(last_move * is_object, tremor) > _span(dataset) * mean_pace
        if not (is_timed or ends_on_a_signal or shows_a_change(dataset, wait, bool(is_arm_still))):
            follows_switch = (switches[wait[0]] != switches[wait[0] - 1]).any()
            thinned = wait[round(_SETTLING_SECONDS * dataset.fps) :] if follows_switch else wait
            is_kept[thinned] = _strides(path[thinned], mean_pace, tremor_of_positions)
    return dataset if is_kept.all() else _thinned(dataset, is_kept, velocities)


def _thinned(dataset: Dataset, is_kept: NDArray[np.bool_], velocities: list[int]) -> Dataset:
    """Each kept timestep also covers the distance of those that are dropped after it."""
    speeds = dataset.actions[:, velocities]
    distances = np.add.reduceat(speeds, np.flatnonzero(is_kept))
    thinned = dataset.keeping(is_kept)
    thinned.actions[:, velocities] = distances.clip(speeds.min(axis=0), speeds.max(axis=0))
    return thinned


def _beyond_tremor(moves: NDArray[np.float64], tremor: NDArray[np.float64]) -> NDArray[np.float64]:
    """The length of each move (..., columns), minus the part that tremor explains."""
    return np.asarray(np.linalg.norm((np.abs(moves) - tremor).clip(min=0), axis=-1))


def _tremor_reach(dataset: Dataset, velocities: list[int]) -> NDArray[np.float64]:
    """The tremor of the actions other than `velocities`, followed by that of the state."""
    of_actions = tremor_reach(dataset.actions.astype(np.float64))
    of_state = tremor_reach(commanded_state(dataset))
    # A joint trembles with its command, but too smoothly to detect.
    for action, column in dataset.space.drives.items():
        if (joint := dataset.space.joints[action]).kind == "position":
            of_state[column] = max(of_state[column], of_actions[action] / abs(joint.scale))
    return np.hstack([np.delete(of_actions, velocities), of_state])


def _is_smooth_motion(
    path: NDArray[np.float64], firsts: NDArray[np.int64], span: int, fastest: float, most_unevenness: float
) -> NDArray[np.bool_]:
    """Whether the `span` timesteps from each of `firsts` are part of a deliberate move, even a slow or curved one."""
    sums = np.vstack([np.zeros_like(path[:1]), path.cumsum(axis=0)])
    is_smooth = np.zeros(len(firsts), bool)
    # The means of five parts, which end with the span, surround it or begin with it. Longer parts even out a tremor.
    for part in (span // 2, span):
        for shift in np.linspace(span - 5 * part, 0, 5).round().astype(int):
            edges = (firsts[:, None] + shift + part * np.arange(6)).clip(0, len(path))
            moves = np.diff(sums[edges], n=2, axis=1) / part**2
            speeds = np.linalg.norm(moves, axis=2)
            unevenness = np.square(np.diff(moves, axis=1)).sum(axis=2).mean(axis=1)
            is_even = unevenness + (_ROUNDING / part**2) ** 2 < most_unevenness * np.square(speeds).mean(axis=1)
            is_smooth |= is_even & (speeds.max(axis=1) < fastest)
    return is_smooth


def commanded_state(dataset: Dataset) -> NDArray[np.float64]:
    """The state, with velocity-controlled joints at their commanded positions. Real ones coast, sag or get blocked."""
    state = dataset.present_state.astype(np.float64)
    for action, column in dataset.space.drives.items():
        if (joint := dataset.space.joints[action]).kind == "velocity":
            moves = joint.gain * dataset.actions[:, action]
            for episode in dataset.episodes:
                for timesteps in dataset.stretches(episode):
                    state[timesteps[1:], column] = state[timesteps[0], column] + moves[timesteps[:-1]].cumsum()
    return state


def _joined(firsts: NDArray[np.int64], span: int, edges: set[int]) -> list[range]:
    """Merges the ranges of `span` timesteps from each of `firsts`, and drops those that touch an episode's edge."""
    parts = np.split(firsts, np.flatnonzero(np.diff(firsts) > span) + 1) if len(firsts) else []
    return [range(part[0], part[-1] + span + 1) for part in parts if edges.isdisjoint((part[0], part[-1] + span))]


def _strides(path: NDArray[np.float64], pace: float, tremor: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Keeps the first timestep, and each one that is more than `pace` away from the last one kept."""
    is_kept = np.zeros(len(path), bool)
    last = 0
    for timestep, point in enumerate(path):
        if not timestep or _beyond_tremor(point - path[last], tremor) > pace:
            is_kept[timestep] = True
            last = timestep
    return is_kept
