"""Detects a change of units from the size of the numbers."""

import re
from collections.abc import Sequence

import numpy as np

from .rotations import Values

# A state's size may differ by this factor from any that was demonstrated.
_USUAL_FACTOR = 4
_FORCES = re.compile(r"(?<![a-z])(force|torque|wrench|effort|load|tactile|touch|ft|f[xyz])s?(?![a-z])")


def is_force(key: str, name: str) -> bool:
    """Whether a state column is named as a force. Its zero drifts, and it is mostly noise until there is contact."""
    return bool(_FORCES.search(f"{key} {name}".lower()))


def _unit(largest: float) -> str:
    """Assumes that an angle stays within two turns."""
    if largest < 13:
        return "radians"
    if largest < 720:
        return "degrees"
    return "raw encoder ticks"


def likely_mix_up(largest: float, largest_in_training: float) -> str:
    found = _unit(largest)
    known = _unit(largest_in_training)
    return (
        "other units or another calibration" if found == known else f"other units, such as {found} in place of {known}"
    )


def wrong_size(values: Values, low: Values, high: Values, sizes: Sequence[float]) -> str | None:
    """Why a state vector is far too large or small, if it is. `sizes` are its smallest, usual and largest length."""
    size = float(np.linalg.norm(values))
    smallest, usual, largest = sizes
    if not (size > _USUAL_FACTOR * largest > 0 or size * _USUAL_FACTOR < smallest > usual / _USUAL_FACTOR):
        return None
    cause = (
        likely_mix_up(np.abs(values).max(), np.abs([low, high]).max()) if size else "a sensor that is not being read"
    )
    return f"is about {size / max(usual, 1e-12):.3g} times as large as in training: probably {cause}"


def beyond_reach(values: Values, low: Values, high: Values) -> Values:
    """How far each column is outside its range, minus a margin as wide as that range."""
    # A joint that hardly moved in training may rest elsewhere now, so its margin is at least the median range.
    excess: Values = np.maximum(low - values, values - high) - np.maximum(high - low, np.median(high - low))
    return excess


def misfit(values: Values, names: Sequence[str], low: Values, high: Values, sizes: Sequence[float]) -> str | None:
    """Why a state vector cannot have the same units and order as the demonstrated ones, or None if it can."""
    excess = beyond_reach(values, low, high)
    if (fault := wrong_size(values, low, high, sizes)) or excess.max() <= 0 or not (high > low).any():
        return fault
    worst = int(excess.argmax())
    return (
        f"has {values[worst]:g} in {names[worst]}, which ranged from {low[worst]:g} to {high[worst]:g} in training: "
        "probably other units, another calibration or another joint order"
    )
