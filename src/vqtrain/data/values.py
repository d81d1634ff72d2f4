"""Faults in the recorded numbers that no file format can show."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings

# A wild value lies this many widths outside the band that holds all but a hundredth of its column on each side.
_OUTLIER_BEYOND = 3
_OUTLIERS_NAMED = 3
# This far out, nothing makes it real: it is a sensor's code for no reading.
_ABSURD_BEYOND = 100
_LONGEST_GLITCH = 2
# With fewer values than this, a column is a switch or a key, for which 0 is a command.
_FEWEST_TARGETS = 10


def check_values(dataset: Dataset, mends: bool, findings: Findings) -> None:
    """Warn of wild values and of constant columns. With `mends`, replace the wild values."""
    for vectors, table, effect in (
        (dataset.state_vectors, dataset.state, "Constant state columns, which the policy will ignore"),
        (dataset.action_vectors, dataset.actions, "Constant action columns, which the policy will repeat"),
    ):
        leaps = _leaps(dataset.state if table is dataset.actions else dataset.actions, dataset)
        names = [(vector, name) for vector in vectors for name in vector.names]
        for (vector, name), column in zip(names, table.T, strict=True):
            label = f"{vector.key}'s {name}" if vector.is_named else name
            _check_outliers(
                dataset, label, column, _outlier_timesteps(column, table is dataset.actions, leaps), mends, findings
            )
        flags = np.ptp(table, axis=0) <= 1e-6 * np.maximum(1, np.abs(table).max(axis=0))
        if constant := [name for (_, name), flag in zip(names, flags, strict=True) if flag]:
            findings.warn(f"{effect}: {', '.join(constant)}.")
    if not np.ptp(dataset.actions, axis=0).any():
        findings.warn(
            "No action ever changes, so the policy will never move. Check that the leader arm or joystick was read "
            "while recording, or name the right columns with --dataset.action_keys."
        )


def _widths_outside(values: NDArray[np.float32], low: float, high: float) -> NDArray[np.float64]:
    # A switch that is seldom on has no band to speak of. Its size then tells a press from a fault.
    width = high - low if high > low else 100 * max(1, abs(high))
    return np.asarray(np.abs(values - values.astype(np.float64).clip(low, high)) / width)


def _steps(table: NDArray[np.float32], dataset: Dataset) -> NDArray[np.float32]:
    """Into each row, from the one before in its stretch."""
    return np.asarray(np.abs(np.diff(table, axis=0, prepend=table[:1])) * ~dataset.is_first[:, None])


def _leaps(table: NDArray[np.float32], dataset: Dataset) -> NDArray[np.bool_]:
    """Per row, whether any column moves far faster there than it usually does."""
    steps = _steps(table, dataset)
    return np.asarray((steps > 2 * np.quantile(steps, 0.99, axis=0)).any(axis=1))


def _outlier_timesteps(column: NDArray[np.float32], is_action: bool, leaps: NDArray[np.bool_]) -> NDArray[np.int64]:
    """`leaps` are those of the states for an action, and of the actions for a state."""
    n_outer = max(1, len(column) // 100)
    low, high = np.sort(column.astype(np.float64))[[min(n_outer, len(column) - 1), max(-n_outer - 1, -len(column))]]
    excess = _widths_outside(column, low, high)
    edges = np.flatnonzero(np.diff(excess > 1, prepend=False, append=False)).reshape(-1, 2)
    is_switch = len(np.unique(column)) <= 3

    def is_real(start: int, stop: int) -> bool:
        # A real movement, however rare, gets there through the values in between.
        if (nearest := excess[start:stop].min()) <= _OUTLIER_BEYOND:
            return True
        # A command can leap, and the robot then shows it.
        is_held = is_action and stop - start > _LONGEST_GLITCH
        is_shown = leaps[max(0, start - 3) : stop + 3].any()
        return bool(nearest < _ABSURD_BEYOND and (is_switch or is_held or is_shown))

    timesteps = np.concatenate([np.arange(0), *(np.arange(*run) for run in edges if not is_real(*run))])
    # A joint that is mostly idle has a narrow band, and its rare movements show how far it really goes.
    others = np.delete(column, timesteps)
    return timesteps[_widths_outside(column[timesteps], float(others.min()), float(others.max())) > _OUTLIER_BEYOND]


def _check_outliers(
    dataset: Dataset,
    name: str,
    column: NDArray[np.float32],
    timesteps: NDArray[np.int64],
    mends: bool,
    findings: Findings,
) -> None:
    if not len(timesteps):
        return
    numbers = list(dataset.episodes)
    episodes = [numbers[place] for place in dataset.episode_places(timesteps)]
    places = [
        f"{column[timestep]:g} in row {timestep - dataset.episodes[episode].start} of episode {episode}"
        for timestep, episode in zip(timesteps[:_OUTLIERS_NAMED], episodes, strict=False)
    ]
    more = f", and {len(timesteps) - len(places)} more" if len(timesteps) > len(places) else ""
    others = np.delete(column, timesteps)
    if is_meant := len(set(episodes)) >= max(2, len(numbers) / 4):
        mends = False
        remedy = "They recur in many episodes, so they are taken to be meant. If not, mend the column."
    elif mends:
        remedy = "The row beside it stands in for each; if they are real, pass --dataset.mend_wild_values=false."
    else:
        remedy = "They squeeze the rest of the column; --dataset.mend_wild_values=true replaces them."
    findings.warn(
        f"{name} has wild values: {'; '.join(places)}{more}, where the rest lie from {others.min():g} to "
        f"{others.max():g}. {remedy}",
        () if is_meant else set(episodes),
    )
    for timestep, episode in zip(timesteps, episodes, strict=True) if mends else ():
        sound = np.setdiff1d(dataset.episodes[episode], timesteps)
        column[timestep] = column[sound[np.abs(sound - timestep).argmin()]] if len(sound) else np.median(others)


def fill_uncommanded(dataset: Dataset, findings: Findings) -> None:
    """Some recorders write 0 as the target of a joint that nobody commands. Its target is then where it stands."""
    actions = [name for vector in dataset.action_vectors for name in vector.names]
    states = [name for vector in dataset.state_vectors for name in vector.names]
    for column, name in enumerate(actions):
        own = states.index(name) if name in states else column
        targets = dataset.actions[:, column]
        is_zero = dataset.actions[:, column] == 0
        if own >= len(states) or len(np.unique(targets)) < _FEWEST_TARGETS or not is_zero.any():
            continue
        readings = dataset.state[:, own]
        gaps = np.abs(targets - readings)
        is_followed = np.median(gaps[~is_zero]) < 0.2 * np.abs(readings[is_zero]).mean()
        # A gripper that is told to close also stops short of 0, but it first moves towards it.
        timesteps = np.flatnonzero(is_zero[:-1] & ~dataset.is_first[1:])
        closed = (gaps[timesteps] - np.abs(readings[timesteps + 1])).sum() / max(
            1, np.count_nonzero(np.diff(timesteps) > 1) + 1
        )
        leaps = np.abs(np.diff(targets))[np.diff(is_zero) & ~dataset.is_first[1:]]
        is_sudden = len(leaps) and np.median(leaps) > 0.8 * gaps[is_zero].mean() > 0
        if is_followed and is_sudden and is_zero.mean() > 0.05 and abs(closed) < 0.05 * gaps[is_zero].mean():
            targets[is_zero] = readings[is_zero]
            findings.warn(
                f"The action {name} is exactly 0 in {is_zero.mean():.0%} of the rows, while its joint stays where "
                "it is. Those rows are learned as holding the joint there."
            )


def mark_jumps(dataset: Dataset) -> None:
    """Begin a stretch wherever several joints are suddenly elsewhere: the recorder paused, and no clock shows it."""
    joints = dataset.state[:, : dataset.state_vectors[0].width] if dataset.state_vectors else dataset.state
    steps = _steps(joints, dataset)
    beside = np.maximum(np.roll(steps, 1, axis=0), np.roll(steps, -1, axis=0))
    least = np.maximum(8 * np.quantile(steps, 0.95, axis=0), 0.1 * np.ptp(joints, axis=0))
    dataset.is_first |= (steps > np.maximum(least, 4 * beside)).sum(axis=1) >= 2
