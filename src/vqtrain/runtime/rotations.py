"""Columns in which one rotation has several representations, such as a quaternion and its negative."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]
RotationKind = Literal["angle", "quaternion", "rotvec"]


@dataclass(frozen=True)
class Rotation:
    kind: RotationKind
    columns: list[int]
    centre: list[float]  # the middle of the demonstrated rotations; a policy uses the representation nearest to it
    turn: float = 2 * np.pi  # a full turn, in the columns' unit
    start: float = -np.pi  # the dataset's angles lie between this and one turn more
    positive: int | None = None  # which of a quaternion's four numbers the dataset keeps positive
    wraps: bool = True  # False if the demonstrations come near the wrap-around point, but never cross it
    is_endless: bool = False  # whether they go all the way round, so that no single representation suits them all

    def nearest(self, values: Values, to: Values) -> Values:
        """`values` (..., width) in the representation that is nearest to `to`."""
        if self.kind == "angle":
            return np.asarray(values + self.turn * np.round((to - values) / self.turn))
        other = self._other(values)
        is_nearer = np.square(other - to).sum(axis=-1) < np.square(values - to).sum(axis=-1)
        return np.where(is_nearer[..., None], other, values)

    def _other(self, values: Values) -> Values:
        if self.kind == "quaternion":
            return -values
        return np.asarray(values * (1 - self.turn / _lengths(values)))

    def as_recorded(self, values: Values) -> Values:
        if self.kind == "angle":
            is_inside = np.abs(values - self.start - self.turn / 2) <= self.turn / 2 * (1 + 1e-6)
            return np.where(is_inside, values, (values - self.start) % self.turn + self.start)
        if self.kind == "rotvec":
            return np.where(_lengths(values) > self.turn / 2, self._other(values), values)
        is_negative = self.positive is not None and values[..., self.positive, None] < 0
        return np.asarray(np.where(is_negative, -values, values) / _lengths(values))


def _lengths(values: Values) -> Values:
    return np.asarray(np.linalg.norm(values, axis=-1, keepdims=True).clip(min=1e-9))


def nearest_representation(rotations: Sequence[Rotation], values: Values, to: Values | None = None) -> Values:
    """Whole vectors, with each rotation in the representation nearest to `to`, or by default to its centre."""
    values = values.copy() if rotations else values
    for rotation in rotations:
        columns = rotation.columns
        reference = np.array(rotation.centre) if to is None else to[..., columns]
        values[..., columns] = rotation.nearest(values[..., columns], reference)
    return values
