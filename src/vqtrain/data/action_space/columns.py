"""The states or the actions of the rows that are imitated, and what can be told of one column alone."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_MOST_LEVELS = 8


@dataclass
class Signals:
    names: list[str]
    owners: list[str]  # per column, its vector's key
    values: NDArray[np.float64]  # (rows, columns)
    stretches: NDArray[np.int64]  # per row, the number of its unbroken run of rows
    forced: dict[int, str]  # by column, the kind that the user gave it

    def timesteps_with(self, n_later: int) -> NDArray[np.int64]:
        """The rows whose stretch goes on for so many more."""
        return np.flatnonzero(self.stretches[n_later:] == self.stretches[: max(0, len(self.stretches) - n_later)])

    def is_named(self, column: int, words: str) -> bool:
        """Whether its name or its vector's has one of `words`, a pattern, as a word of its own."""
        return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", f"{self.owners[column]} {self.names[column]}".lower()))

    def levels(self, column: int) -> list[float]:
        """Its values, if it only ever has a few: up to three, or some more that it holds for long."""
        values = self.values[:, column]
        levels = np.unique(values)
        is_held = len(levels) <= _MOST_LEVELS and np.count_nonzero(np.diff(values)) < len(values) / 10
        is_few = 1 < len(levels) < len(values) / 2 and (len(levels) <= 3 or is_held)
        return levels.tolist() if is_few or self.forced.get(column) == "switch" else []
