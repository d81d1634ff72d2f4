"""Checked numbers, from metadata and from an episode's columns."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vqtrain.errors import UsageError

LARGEST_EPISODE_NUMBER = 10**9
_WIDEST_VECTOR = 10_000
_LARGEST_VALUE = 1e15
_YES = ("true", "yes", "y", "t", "success", "succeeded", "successful", "ok", "pass", "passed")
_NO = ("false", "no", "n", "f", "fail", "failed", "failure", "unsuccessful")


def number(value: Any) -> float | None:
    """A finite number, however a writer stored it."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    try:
        return float(value) if math.isfinite(float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _text(value: Any) -> str:
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip().lower()


def _is_unset(value: Any) -> bool:
    return _text(value) in ("", "none", "null", "nan", "[]")


def mark(value: Any, where: str) -> bool | None:
    """A yes or a no, however a person typed it. None if it is unset."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if (found := number(value)) is not None:
        return found > 0
    if _is_unset(value):
        return None
    if _text(value) not in _YES + _NO:
        raise UsageError(f"Cannot read {where}: {_text(value)[:40]!r} is neither true nor false. Correct it.")
    return _text(value) in _YES


def rate(value: Any, where: str) -> float | None:
    """Timesteps per second, also as "30 Hz", "29,97" or "30000/1001". None if it is unset or not above 0."""
    found = number(value)
    if found is None and not _is_unset(value):
        written = re.fullmatch(r"(\d+(?:\.\d*|,\d\d?)?)(?:/([1-9]\d*))?\s*(fps|hz)?", _text(value))
        if not written:
            raise UsageError(
                f"Cannot read {where}: {_text(value)[:40]!r} is not a rate. Write it as a number, such as 30."
            )
        found = float(written[1].replace(",", ".")) / int(written[2] or 1)
    return found if found and found > 0 else None


def episode_numbers(value: Any, where: str) -> set[int]:
    """From a list, one number, or text such as "3, 4" or "3-7"."""
    numbers = set[int]()
    text = "" if _is_unset(value) else re.sub(r"\s*-\s*", "-", _text(value))
    for part in re.findall(r"[^\s,;\[\]()'\"]+", text):
        found = re.fullmatch(r"(\d{1,9})(?:\.0*)?(?:-(\d{1,6}))?", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise UsageError(
                f"Cannot read {where}: {part[:40]!r} is not an episode number. Write a list, such as [3, 4]."
            )
        numbers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return numbers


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
