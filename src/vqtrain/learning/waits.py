"""Where a person waits or dithers in mid-task. A policy that imitates such hesitation stalls.

Such a stretch keeps its path, but only as many rows as it takes at the recordings' mean pace.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.learning.cues import are_timed, shows_a_change
from vqtrain.learning.taps import is_tapped
from vqtrain.learning.tremor import movement_scale, tremor_reach

_SHORTEST_SECONDS = 0.4
_FEWEST_TIMESTEPS = 4
# A wait gets on at under this share of the mean pace. A joystick's small moves are taps between stops, and a policy
# stalls in those stops. A hand that leads by position moves slowly where it must be precise, and that must stay.
_SLOW_VELOCITIES = 0.3
_SLOW_POSITIONS = 0.1
# A move is smooth if its speed changes by less than this share from one part to the next, in the mean square.
_MOST_UNEVENNESS = 0.3
_ROUNDING = 1e-4
# Taps of a key are smooth on average too, so among taps only an even speed counts.
_MOST_UNEVENNESS_OF_TAPS = 0.03
# Smoothness is judged only among parts that are at most this many times as fast as a wait.
_STILL_SLOW = 3
# After a switch, such as a gripper that the state does not show, this much of a wait stays for it to take effect.
_SETTLING_SECONDS = 0.3


class _Motion(NamedTuple):
    """The actions other than velocities, then the state, each in its own scale."""

    path: NDArray[np.float64]  # (rows, D)
    tremor: NDArray[np.float64]  # (D,)
    mean_pace: float  # for each timestep
    velocities: list[int]  # the action columns that are left out
    waits: list[range]


def _span(dataset: Dataset) -> int:
    return max(_FEWEST_TIMESTEPS, round(_SHORTEST_SECONDS * dataset.fps))


def _find_waits(dataset: Dataset) -> _Motion | None:
    drives = dataset.space.drives
    span = _span(dataset)
    stretches = [timesteps for episode in dataset.episodes for timesteps in dataset.stretches(episode)]
    firsts = np.concatenate([np.arange(timesteps.start, timesteps.stop - span) for timesteps in stretches])
    # Where no state follows the actions, a steady velocity would pass for a wait.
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
    most_unevenness = _MOST_UNEVENNESS_OF_TAPS if is_tapped(dataset, 2 * span) else _MOST_UNEVENNESS
    is_smooth = _is_smooth_motion(path, slow_firsts, span, _STILL_SLOW * slow * paces.mean(), most_unevenness)
    # The second row is an edge too, since the first may be left over from the episode before.
    edges = {timestep for timesteps in stretches for timestep in (*timesteps[:2], timesteps[-1])}
    return _Motion(path, tremor, float(paces.mean()), velocities, _joined(slow_firsts[~is_smooth], span, edges))


def has_timed_waits(dataset: Dataset) -> bool:
    motion = _find_waits(dataset)
    return motion is not None and bool(are_timed(dataset, motion.waits, motion.path).any())


def without_waits(dataset: Dataset, keeps_timed: bool = True) -> Dataset:
    """The same episodes, joined up around their waits. Those before and after the task stay, and those with a cue.

    Only a policy with a memory can learn a wait that always lasts the same time, so only it `keeps_timed` ones.
    """
    if (motion := _find_waits(dataset)) is None:
        return dataset
    path, tremor, mean_pace, velocities, waits = motion
    drives = dataset.space.drives
    first_state = dataset.actions.shape[1] - len(velocities)
    # Dropped velocities are added to a kept one, so their path counts in full, or the sum could outgrow every step.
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
    """Each kept row also covers the distance of those that are dropped after it."""
    speeds = dataset.actions[:, velocities]
    distances = np.add.reduceat(speeds, np.flatnonzero(is_kept))
    thinned = dataset.keeping(is_kept)
    thinned.actions[:, velocities] = distances.clip(speeds.min(axis=0), speeds.max(axis=0))
    return thinned


def _beyond_tremor(moves: NDArray[np.float64], tremor: NDArray[np.float64]) -> NDArray[np.float64]:
    """The length of each move (..., columns), less what tremor explains."""
    return np.asarray(np.linalg.norm((np.abs(moves) - tremor).clip(min=0), axis=-1))


def _tremor_reach(dataset: Dataset, velocities: list[int]) -> NDArray[np.float64]:
    """Of the actions other than `velocities`, then of the state."""
    of_actions = tremor_reach(dataset.actions.astype(np.float64))
    of_state = tremor_reach(commanded_state(dataset))
    # A joint trembles with its command, though too smoothly to tell.
    for action, column in dataset.space.drives.items():
        if (joint := dataset.space.joints[action]).kind == "position":
            of_state[column] = max(of_state[column], of_actions[action] / abs(joint.scale))
    return np.hstack([np.delete(of_actions, velocities), of_state])


def _is_smooth_motion(
    path: NDArray[np.float64], firsts: NDArray[np.int64], span: int, fastest: float, most_unevenness: float
) -> NDArray[np.bool_]:
    """Whether the `span` rows from each of `firsts` are part of a deliberate move, however slow, straight or curved."""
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
    """Each joint under velocity control is where it was told to be: the real one coasts, sags and stands to press."""
    state = dataset.present_state.astype(np.float64)
    for action, column in dataset.space.drives.items():
        if (joint := dataset.space.joints[action]).kind == "velocity":
            moves = joint.gain * dataset.actions[:, action]
            for timesteps in (timesteps for episode in dataset.episodes for timesteps in dataset.stretches(episode)):
                state[timesteps[1:], column] = state[timesteps[0], column] + moves[timesteps[:-1]].cumsum()
    return state


def _joined(firsts: NDArray[np.int64], span: int, edges: set[int]) -> list[range]:
    """The stretches from each of `firsts` to `span` rows later, merged, without those that touch an episode's edge."""
    parts = np.split(firsts, np.flatnonzero(np.diff(firsts) > span) + 1) if len(firsts) else []
    return [range(part[0], part[-1] + span + 1) for part in parts if edges.isdisjoint((part[0], part[-1] + span))]


def _strides(path: NDArray[np.float64], pace: float, tremor: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The first row, and each that is a stride from the last one kept."""
    is_kept = np.zeros(len(path), bool)
    last = 0
    for timestep, place in enumerate(path):
        if not timestep or _beyond_tremor(place - path[last], tremor) > pace:
            is_kept[timestep] = True
            last = timestep
    return is_kept
