"""Detects from a thumbnail that an image clearly differs from the dataset's, under any lighting or tablecloth."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

View = NDArray[np.float64]
"""The mean colours of a coarse grid, (side, side, 3)."""

# In levels of 255.
BLACK_BELOW = 10
_FAINTEST_PATTERN = 6
_FAINTEST_HUE = 0.06
_SIDE = 12
_SAMPLES = 4
# A fault is reported if the corrected image matches the usual one this well, and if the uncorrected image's mismatch
# is this many times as large.
_LEAST_MATCH = 0.8
_CLEARER = 3
_TURNS: dict[str, slice | tuple[slice, slice]] = {
    "is turned by 180 degrees": np.s_[::-1, ::-1],
    "is upside down": np.s_[::-1],
    "is mirrored": np.s_[:, ::-1],
}


def thumbnail(image: NDArray[np.uint8], side: int = _SIDE) -> View:
    """The thumbnail of an image (H, W, 3) of any resolution."""
    n_samples = side * _SAMPLES
    rows, columns = (((np.arange(n_samples) + 0.5) * length / n_samples).astype(int) for length in image.shape[:2])
    return np.asarray(image[rows[:, None], columns].reshape(side, _SAMPLES, side, _SAMPLES, 3).mean(axis=(1, 3)))


def as_view(stored: Sequence[int]) -> View:
    side = round((len(stored) / 3) ** 0.5)
    return np.reshape(stored, (side, side, 3)).astype(np.float64)


def _mismatch(first: View, second: View) -> float:
    """From 0 for the same pattern, in any light, to 1 for an unrelated one."""
    first, second = (view - view.mean(axis=(0, 1)) for view in (first, second))
    if min(first.std(), second.std()) < _FAINTEST_PATTERN:
        return 1.0
    return float(1 - (first * second).mean() / (first.std() * second.std()))


def _hues(view: View) -> View:
    return np.asarray(view / (view.sum(axis=-1, keepdims=True) + 3 * BLACK_BELOW))


def has_swapped_colours(view: View, usual: View) -> bool | None:
    """Whether red and blue are swapped, or None if unclear. A new tablecloth changes some colours, but never all."""
    found = _hues(view)
    known = _hues(usual)
    is_informative = np.abs(known[..., 0] - known[..., 2]) > _FAINTEST_HUE
    right = np.abs(found - known).max(axis=-1)[is_informative]
    swapped = np.abs(found[..., ::-1] - known).max(axis=-1)[is_informative]
    if is_informative.sum() < 3:
        return None
    if (swapped < right / _CLEARER).mean() > 0.75 and (right < swapped / 2).mean() < 0.03:
        return True
    return False if (right < swapped / 2).mean() > 0.1 else None


def other_cause(view: View, usual: View, others: dict[str, View]) -> str | None:
    """How the image is rotated or flipped, or which of the `others` took it, if that matches much better."""
    matches = {
        f"{how}. Use the same orientation as in the dataset": _mismatch(view[turn], usual)
        for how, turn in _TURNS.items()
    }
    matches |= {
        f"{how}. Use the same orientation as in the dataset": _mismatch(np.rot90(view, n), usual)
        for how, n in (("is turned to the right", 1), ("is turned to the left", 3))
    }
    matches |= {
        f"shows what {key} showed in training: the cameras are swapped. Exchange them": _mismatch(view, other)
        for key, other in others.items()
    }
    cause = min(matches, key=matches.__getitem__)
    is_clear = matches[cause] < 1 - _LEAST_MATCH and _mismatch(view, usual) > _CLEARER * matches[cause] + 0.05
    return cause if is_clear else None
