"""The states or the actions of the imitated timesteps, and what can be inferred from a single column."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_MAX_LEVELS = 8


@dataclass
class Signals:
    names: list[str]
    owners: list[str]  # per column, its vector's key
    values: NDArray[np.float64]  # (timesteps, columns)
    stretches: NDArray[np.int64]  # per timestep, the index of its stretch (an unbroken run of timesteps)
    forced: dict[int, str]  # by column, the kind that the user gave it

    def timesteps_with(self, n_later: int) -> NDArray[np.int64]:
        """The timesteps that are followed by at least `n_later` more in their stretch."""
        return np.flatnonzero(self.stretches[n_later:] == self.stretches[: max(0, len(self.stretches) - n_later)])

    def is_named(self, column: int, words: str) -> bool:
        """Whether its name or its vector's contains a whole word that matches the pattern `words`."""
        return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", f"{self.owners[column]} {self.names[column]}".lower()))

    def levels(self, column: int) -> list[float]:
        """Its distinct values if there are few: up to three, or a few more if it rarely changes."""
        values = self.values[:, column]
        levels = np.unique(values)
        is_held = len(levels) <= _MAX_LEVELS and np.count_nonzero(np.diff(values)) < len(values) / 10
        is_few = 1 < len(levels) < len(values) / 2 and (len(levels) <= 3 or is_held)
        return levels.tolist() if is_few or self.forced.get(column) == "switch" else []
