"""How much each column of a table moves, and the one rule by which an idle joint counts for little."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def with_floor(sizes: NDArray[Any], share: float = 1) -> NDArray[Any]:
    """Each size, but at least `share` of the median one. Divided by its own size, an idle joint's noise would count."""
    return np.asarray(np.maximum(sizes, share * np.median(sizes)) + 1e-12)


class ColumnStats:
    def __init__(self, table: NDArray[Any]) -> None:
        """`table` is (..., columns)."""
        self._values = table.reshape(int(np.prod(table.shape[:-1])), table.shape[-1])

    @property
    def is_constant(self) -> NDArray[np.bool_]:
        """Per column, whether its range is only rounding error."""
        return np.asarray(np.ptp(self._values, axis=0) <= 1e-6 * np.maximum(1, np.abs(self._values).max(axis=0)))

    def scales(self, floor: float = 1) -> NDArray[Any]:
        """What to divide the columns by to compare their moves: their deviations, `with_floor`."""
        return with_floor(self._values.std(axis=0), floor)
