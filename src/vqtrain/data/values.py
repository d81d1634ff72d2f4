"""Problems in the recorded values that checking the file format cannot find."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings
from vqtrain.data.forces import force_columns
from vqtrain.runtime.column_stats import ColumnStats
from vqtrain.runtime.units import is_force

# An outlier is this many band widths outside the band from its column's 1st to its 99th percentile.
_OUTLIER_BEYOND = 3
_OUTLIERS_NAMED = 3
# This far out, a value is never real: it is a sensor's code for no reading.
_ABSURD_BEYOND = 100
_LONGEST_GLITCH = 2
# A short peak of a force is a contact, unless it is this large: the largest signed 16-bit number, or more.
_IMPOSSIBLE_FORCE = 2**15 - 1
# With fewer values than this, a column is a switch or a key, for which 0 is a command.
_FEWEST_TARGETS = 10


def with_values_checked(dataset: Dataset, replaces: bool, findings: Findings) -> Dataset:
    """Warn about outliers and constant columns. With `replaces`, replace the outliers."""
    dataset = replace(dataset, state=dataset.state.copy(), actions=dataset.actions.copy())
    for vectors, table, effect in (
        (dataset.state_vectors, dataset.state, "Constant state columns, which the policy will ignore"),
        (dataset.action_vectors, dataset.actions, "Constant action columns, which the policy will repeat"),
    ):
        jumps = _jumps(dataset.state if table is dataset.actions else dataset.actions, dataset)
        names = [(vector, name) for vector in vectors for name in vector.names]
        for (vector, name), column in zip(names, table.T, strict=True):
            label = f"{vector.key}'s {name}" if vector.is_named else name
            outliers = _outlier_timesteps(column, table is dataset.actions, jumps)
            if table is dataset.state and is_force(vector.key, name):
                outliers = outliers[np.abs(column[outliers]) >= _IMPOSSIBLE_FORCE]
            _check_outliers(dataset, label, column, outliers, replaces, findings)
        flags = ColumnStats(table).is_constant
        if constant := [name for (_, name), flag in zip(names, flags, strict=True) if flag]:
            findings.warn(f"{effect}: {', '.join(constant)}.")
    if not np.ptp(dataset.actions, axis=0).any():
        findings.warn(
            "No action ever changes, so the policy will never move. Check that the leader arm or joystick was read "
            "while recording, or name the right columns with --dataset.action_keys."
        )
    return dataset


def _widths_outside(values: NDArray[np.float32], low: float, high: float) -> NDArray[np.float64]:
    # A switch that is rarely on has a band of width 0. The value's size then separates a press from a fault.
    width = high - low if high > low else 100 * max(1, abs(high))
    return np.asarray(np.abs(values - values.astype(np.float64).clip(low, high)) / width)


def _steps(table: NDArray[np.float32], dataset: Dataset) -> NDArray[np.float32]:
    """The absolute change at each timestep, since the previous one in its stretch."""
    return np.asarray(np.abs(np.diff(table, axis=0, prepend=table[:1])) * ~dataset.is_first[:, None])


def _jumps(table: NDArray[np.float32], dataset: Dataset) -> NDArray[np.bool_]:
    """Per timestep, whether any column moves far faster there than it usually does."""
    steps = _steps(table, dataset)
    return np.asarray((steps > 2 * np.quantile(steps, 0.99, axis=0)).any(axis=1))


def _outlier_timesteps(column: NDArray[np.float32], is_action: bool, jumps: NDArray[np.bool_]) -> NDArray[np.int64]:
    """`jumps` are those of the states for an action, and of the actions for a state."""
    n_outer = max(1, len(column) // 100)
    low, high = np.sort(column.astype(np.float64))[[min(n_outer, len(column) - 1), max(-n_outer - 1, -len(column))]]
    excess = _widths_outside(column, low, high)
    edges = np.flatnonzero(np.diff(excess > 1, prepend=False, append=False)).reshape(-1, 2)
    is_switch = len(np.unique(column)) <= 3

    def is_real(start: int, stop: int) -> bool:
        # A real movement, however rare, gets there through the values in between.
        if (nearest := excess[start:stop].min()) <= _OUTLIER_BEYOND:
            return True
        # A command can jump, and the robot then shows it.
        is_held = is_action and stop - start > _LONGEST_GLITCH
        is_shown = jumps[max(0, start - 3) : stop + 3].any()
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
    replaces: bool,
    findings: Findings,
) -> None:
    if not len(timesteps):
        return
    numbers = list(dataset.episodes)
    episodes = [numbers[place] for place in dataset.episode_indices(timesteps)]
    places = [
        f"{column[timestep]:g} at timestep {timestep - dataset.episodes[episode].start} of episode {episode}"
        for timestep, episode in zip(timesteps[:_OUTLIERS_NAMED], episodes, strict=False)
    ]
    more = f", and {len(timesteps) - len(places)} more" if len(timesteps) > len(places) else ""
    others = np.delete(column, timesteps)
    if is_intended := len(set(episodes)) >= max(2, len(numbers) / 4):
        replaces = False
        remedy = "They occur in many episodes, so they are assumed to be intended. If not, fix the column."
    elif replaces:
        remedy = (
            "Each is replaced by the nearest normal value. If they are real, pass --dataset.mend_wild_values=false."
        )
    else:
        remedy = "They distort the scaling of the column. To replace them, pass --dataset.mend_wild_values=true."
    findings.warn(
        f"{name} has outliers: {'; '.join(places)}{more}. The other values range from {others.min():g} to "
        f"{others.max():g}. {remedy}",
        () if is_intended else set(episodes),
    )
    if not replaces:
        return
    for timestep, episode in zip(timesteps, episodes, strict=True):
        normal = np.setdiff1d(dataset.episodes[episode], timesteps)
        column[timestep] = column[normal[np.abs(normal - timestep).argmin()]] if len(normal) else np.median(others)


def with_uncommanded_filled(dataset: Dataset, findings: Findings) -> Dataset:
    """Some recorders write 0 as the target of a joint that nobody commands. Use its position as the target."""
    dataset = replace(dataset, actions=dataset.actions.copy())
    actions = [name for vector in dataset.action_vectors for name in vector.names]
    states = [name for vector in dataset.state_vectors for name in vector.names]
    for column, name in enumerate(actions):
        state_column = states.index(name) if name in states else column
        targets = dataset.actions[:, column]
        is_zero = dataset.actions[:, column] == 0
        if state_column >= len(states) or len(np.unique(targets)) < _FEWEST_TARGETS or not is_zero.any():
            continue
        readings = dataset.state[:, state_column]
        gaps = np.abs(targets - readings)
        is_followed = np.median(gaps[~is_zero]) < 0.2 * np.abs(readings[is_zero]).mean()
        # A gripper that is told to close also stops short of 0, but it first moves towards it.
        timesteps = np.flatnonzero(is_zero[:-1] & ~dataset.is_first[1:])
        closed = (gaps[timesteps] - np.abs(readings[timesteps + 1])).sum() / max(
            1, np.count_nonzero(np.diff(timesteps) > 1) + 1
        )
        jumps = np.abs(np.diff(targets))[np.diff(is_zero) & ~dataset.is_first[1:]]
        is_sudden = len(jumps) and np.median(jumps) > 0.8 * gaps[is_zero].mean() > 0
        if is_followed and is_sudden and is_zero.mean() > 0.05 and abs(closed) < 0.05 * gaps[is_zero].mean():
            targets[is_zero] = readings[is_zero]
            findings.warn(
                f"The action {name} is exactly 0 in {is_zero.mean():.0%} of the timesteps, while its joint stays where "
                "it is. Those timesteps are learned as holding the joint there."
            )
    return dataset


def with_jumps_marked(dataset: Dataset) -> Dataset:
    """Begin a stretch wherever several joints jump at once: the recorder paused, and no clock shows it."""
    joints = dataset.state[:, : dataset.state_vectors[0].width] if dataset.state_vectors else dataset.state
    joints = joints[:, np.logical_not(force_columns(dataset))[: joints.shape[1]]]  # A contact makes a force jump.
    steps = _steps(joints, dataset)
    neighbours = np.maximum(np.roll(steps, 1, axis=0), np.roll(steps, -1, axis=0))
    least = np.maximum(8 * np.quantile(steps, 0.95, axis=0), 0.1 * np.ptp(joints, axis=0))
    is_jump = (steps > np.maximum(least, 4 * neighbours)).sum(axis=1) >= 2
    return replace(dataset, is_first=dataset.is_first | is_jump)
