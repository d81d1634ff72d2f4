"""The pause at the start of an episode. A policy that imitates it waits forever, because its input never changes."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.policy import PolicyConfig
from vqtrain.data.dataset import Dataset
from vqtrain.learning.cues import end_on_a_cue
from vqtrain.learning.tremor import movement_scale, tremor_reach
from vqtrain.learning.waits import commanded_state

# As shares of a column's standard deviation: hand tremor stays within the first, and a movement exceeds the second.
_TREMOR = 0.02
_MOVEMENT = 0.2


def active_stretches(dataset: Dataset, config: PolicyConfig) -> dict[int, list[range]]:
    """Each episode's stretches without their leading pause. What remains of it is shorter than an executed chunk."""
    stretches = {episode: dataset.stretches(episode) for episode in dataset.episodes}
    every = [timesteps for ranges in stretches.values() for timesteps in ranges]
    lengths = dict(zip(every, leading_pauses(dataset, every), strict=True))
    for episodes in dataset.episodes_by_task.values():
        firsts = [stretches[episode][0] for episode in episodes if dataset.is_whole(episode)]
        if end_on_a_cue(dataset, [timesteps[: lengths[timesteps]] for timesteps in firsts]):
            lengths |= dict.fromkeys(firsts, 0)
    kept = config.n_executed_actions // 4
    return {
        episode: [timesteps[max(0, lengths[timesteps] - kept) :] for timesteps in ranges]
        for episode, ranges in stretches.items()
    }


def leading_pauses(dataset: Dataset, stretches: list[range]) -> list[int]:
    """For each stretch, the number of timesteps before its actions, or the state that they drive, begin to move."""
    # A steady velocity is a constant action, so for actions other than positions we must look at the state.
    space = dataset.space
    # If most actions have a known state column, the other columns can only settle or drift, so we ignore them.
    is_understood = 2 * len(space.drives) > dataset.actions.shape[1]
    columns: list[int] | slice = slice(None)
    if is_understood:
        columns = [column for action, column in space.drives.items() if not space.is_followed[action]]
    values = np.hstack([dataset.actions, commanded_state(dataset)[:, columns]])
    scaled = values / movement_scale(values, tremor_reach(values))
    paths = [scaled[timesteps] for timesteps in stretches]
    # Without a state, a constant action may be a steady velocity, unless it is near zero.
    return [_pause(path) if dataset.present_state.size or np.abs(path[0]).max() < _MOVEMENT else 0 for path in paths]


def _pause(path: NDArray[np.float64]) -> int:
    if (length := _rest(path)) or len(path) < 2:
        return length
    # Some recorders leave the last episode's reading in the first timestep.
    is_stale = np.abs(path[1] - path[0]).max() > _TREMOR and (length := _rest(path[1:])) > 1
    return length + 1 if is_stale else 0


def _rest(path: NDArray[np.float64]) -> int:
    distances = np.abs(path - path[0]).max(axis=1)
    onset = int((distances > _MOVEMENT).argmax())
    if not onset:
        return 0
    before = distances[:onset]
    tremor = max(_TREMOR, 1.5 * float(np.median(before[: (onset + 1) // 2])))
    return int(np.flatnonzero(before <= tremor)[-1])
