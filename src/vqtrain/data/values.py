"""Faults in the recorded numbers that no file format can show."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings, name_episodes

# A wild value lies this many widths outside the band that holds all but a hundredth of its column on each side.
_WILD_BEYOND = 3
_WILD_VALUES_NAMED = 3
# One turn in radians, in degrees and in a 12-bit encoder's ticks.
_TURNS = (2 * np.pi, 360.0, 4096.0)


def check_values(dataset: Dataset, mends: bool, findings: Findings) -> None:
    """Warn of wild values, of angles that wrap and of constant columns. With `mends`, replace the wild values."""
    for vectors, table, effect in (
        (dataset.state_vectors, dataset.state, "Constant state columns, which the policy will ignore"),
        (dataset.action_vectors, dataset.actions, "Constant action columns, which the policy will repeat"),
    ):
        names = [(vector, name) for vector in vectors for name in vector.names]
        for (vector, name), column in zip(names, table.T, strict=True):
            label = f"{vector.key}'s {name}" if vector.is_named else name
            _check_wild_values(dataset, label, column, mends, findings)
            _check_wrapping(dataset, label, column, findings)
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


def _wild_rows(column: NDArray[np.float32]) -> NDArray[np.int64]:
    n_outer = max(1, len(column) // 100)
    low, high = np.sort(column.astype(np.float64))[[min(n_outer, len(column) - 1), max(-n_outer - 1, -len(column))]]
    excess = _widths_outside(column, low, high)
    edges = np.flatnonzero(np.diff(excess > 1, prepend=False, append=False)).reshape(-1, 2)
    # A real movement, however rare, gets there through the values in between.
    leaps = [np.arange(start, stop) for start, stop in edges if excess[start:stop].min() > _WILD_BEYOND]
    rows = np.concatenate([np.arange(0), *leaps])
    # A joint that is mostly idle has a narrow band, and its rare movements show how far it really goes.
    others = np.delete(column, rows)
    return rows[_widths_outside(column[rows], float(others.min()), float(others.max())) > _WILD_BEYOND]


def _check_wild_values(
    dataset: Dataset, name: str, column: NDArray[np.float32], mends: bool, findings: Findings
) -> None:
    if not len(rows := _wild_rows(column)):
        return
    numbers = list(dataset.episodes)
    episodes = [numbers[place] for place in dataset.episode_places(rows)]
    places = [
        f"{column[row]:g} in row {row - dataset.episodes[episode].start} of episode {episode}"
        for row, episode in zip(rows[:_WILD_VALUES_NAMED], episodes, strict=False)
    ]
    more = f", and {len(rows) - len(places)} more" if len(rows) > len(places) else ""
    others = np.delete(column, rows)
    if is_meant := len(set(episodes)) >= max(2, len(numbers) / 4):
        mends, remedy = False, "They recur in many episodes, so they are taken to be meant. If not, mend the column."
    elif mends:
        remedy = "The row beside it stands in for each; if they are real, pass --dataset.mend_wild_values=false."
    else:
        remedy = "They squeeze the rest of the column; --dataset.mend_wild_values=true replaces them."
    findings.warn(
        f"{name} has wild values: {'; '.join(places)}{more}, where the rest lie from {others.min():g} to "
        f"{others.max():g}. {remedy}",
        () if is_meant else set(episodes),
    )
    for row, episode in zip(rows, episodes, strict=True) if mends else ():
        sound = np.setdiff1d(dataset.episodes[episode], rows)
        column[row] = column[sound[np.abs(sound - row).argmin()]] if len(sound) else np.median(others)


def _check_wrapping(dataset: Dataset, name: str, column: NDArray[np.float32], findings: Findings) -> None:
    steps = np.abs(np.diff(column))
    steps[[rows.start - 1 for rows in dataset.episodes.values() if rows.start]] = 0
    for turn in _TURNS:
        leaps = np.flatnonzero(np.abs(steps / turn - 1) < 0.1)
        # An angle leaps by a whole turn or hardly at all; a switch has no values in between.
        is_angle = len(leaps) == np.count_nonzero(steps > turn / 4) and np.ptp(column) < 1.02 * turn
        if len(leaps) and is_angle and len(np.unique(column)) > 3:
            episodes = set(np.array(list(dataset.episodes))[dataset.episode_places(leaps)].tolist())
            findings.warn(
                f"{name} looks like an angle that wraps round: it leaps by about {turn:.4g} in "
                f"{name_episodes(episodes)}. A policy takes that for a real movement, and may swing the joint through "
                "it. Calibrate the joint so that the wrap lies outside its range, or unwrap the column.",
                episodes,
            )
