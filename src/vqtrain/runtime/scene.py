"""Finds a camera's usual scene in an image by its edges, which change little with the lighting or a tablecloth."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Edges = NDArray[np.float32]
"""The strength of the vertical and the horizontal edges, from 0 to 1, as (2, _SIDE, _SIDE)."""

_SIDE = 64
_SAMPLES = 2
# As a share of the mean brightness. All edges well above this count the same.
_FAINT_EDGE = 0.07
# A line that stands out from its surroundings by less than this is noise.
_NOISE = 0.06
# A scene needs this sum of squared lines to be recognized. One clear line across the image has about 25.
_LEAST_DETAIL = 15
# In cells. The policy corrects for a shift of up to a sixteenth of the image's longer side, and the rest is margin.
_REACH_DOWN = 6
_REACH_ACROSS = 4
_PADDED = 3 * _SIDE // 2


class Match(NamedTuple):
    """A score is 1 if all of the scene's lines are present, and 0 if none is."""

    in_place: float
    shifted: float  # the best at any larger shift


def edges_of(image: NDArray[np.uint8]) -> Edges:
    """The edges of an image (H, W, 3) of any resolution."""
    n_samples = _SIDE * _SAMPLES
    rows, columns = (((np.arange(n_samples) + 0.5) * length / n_samples).astype(int) for length in image.shape[:2])
    sampled = image.take(rows, axis=0).take(columns, axis=1).transpose(2, 0, 1).astype(np.float32, order="C")
    small = sum(sampled[:, down::_SAMPLES, across::_SAMPLES] for down, across in np.ndindex(_SAMPLES, _SAMPLES))
    padded = np.pad(small, [(0, 0), (1, 1), (1, 1)], "edge")
    horizontal_steps = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    vertical_steps = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    steps = np.abs([horizontal_steps, vertical_steps]).mean(axis=1)
    return np.asarray(steps / (steps + _FAINT_EDGE * padded.mean() + 1e-3), np.float32)


def lines_of(edges: list[Edges]) -> Edges | None:
    """The lines that most images share, scaled so that the median image scores 1. None if there are too few."""
    usual = np.median(edges, axis=0)
    padded = np.pad(usual, [(0, 0), (3, 3), (3, 3)], "edge")
    lines = usual - np.mean([padded[:, y : y + _SIDE, x : x + _SIDE] for y, x in np.ndindex(7, 7)], axis=0)
    lines[np.abs(lines) < _NOISE] = 0
    if np.square(lines).sum() < _LEAST_DETAIL:
        return None
    lines -= lines.mean()
    return np.asarray(lines / (lines * usual).sum(), np.float32)


class Scene:
    def __init__(self, lines: Edges) -> None:
        self._spectrum = np.fft.rfft2(lines.astype(np.float32), (_PADDED, _PADDED)).conj()
        distances = np.abs(np.fft.fftfreq(_PADDED, 1 / _PADDED))
        self._is_in_place = (distances[:, None] <= _REACH_DOWN) & (distances <= _REACH_ACROSS)

    def match(self, edges: Edges) -> Match:
        spectrum = np.fft.rfft2(edges - edges.mean(), (_PADDED, _PADDED))
        by_shift = np.fft.irfft2((spectrum * self._spectrum).sum(axis=0), (_PADDED, _PADDED))
        return Match(float(by_shift[self._is_in_place].max()), float(by_shift[~self._is_in_place].max()))
