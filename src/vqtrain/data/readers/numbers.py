"""Checked numbers, from metadata and from an episode's columns."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

LARGEST_EPISODE_NUMBER = 10**9
_WIDEST_VECTOR = 10_000
_LARGEST_VALUE = 1e15


def number(value: Any) -> float | None:
    """A finite number, however a writer stored it."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    try:
        return float(value) if math.isfinite(float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def check_width(width: int, key: str) -> None:
    if not 0 < width <= _WIDEST_VECTOR:
        raise ValueError(f"column {key}: a row has {width:,} values; the limits are 1 to {_WIDEST_VECTOR:,}")


def as_vectors(values: NDArray[np.generic], key: str) -> NDArray[np.float32]:
    """(rows, ...) to (rows, width). Raises ValueError, naming the row and the column."""
    check_width(values[0].size, key)
    wide = values.reshape(len(values), -1).astype(np.float64)
    if len(bad := np.argwhere(~(np.abs(wide) <= _LARGEST_VALUE))):
        row, position = bad[0]
        found = (
            "NaN or null" if np.isnan(wide[row, position]) else f"{wide[row, position]:g}".replace("inf", "infinity")
        )
        raise ValueError(f"row {row}, column {key}[{position}]: {found} is not a usable number")
    return wide.astype(np.float32)
