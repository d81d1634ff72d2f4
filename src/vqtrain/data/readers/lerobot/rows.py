"""From a table's rows to episodes of checked numbers."""

import contextlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from vqtrain.data.findings import Findings
from vqtrain.data.readers import parquet
from vqtrain.data.readers.numbers import as_vectors

CLOCKS = ("episode_index", "frame_index", "index", "timestamp", "task_index")

Rows = NDArray[np.int64]
Clocks = dict[str, NDArray[np.float64]]
"""The bookkeeping columns that a table has."""


@dataclass
class EpisodeRows:
    places: list[tuple[str, Rows]]  # the tables that hold it, each with its rows there, in order
    vectors: dict[str, NDArray[np.float32]]
    clocks: Clocks

    def __len__(self) -> int:
        return sum(len(rows) for _, rows in self.places)

    def extend(self, rest: "EpisodeRows") -> None:
        """Add the part that lies in a later table."""
        before, after = self.clocks.get("frame_index"), rest.clocks.get("frame_index")
        if before is None or after is None or not before[-1] < after[0]:
            raise ValueError(f"is also in {self.places[0][0]}; remove the stale file")
        self.places += rest.places
        self.vectors = {key: np.concatenate([values, rest.vectors[key]]) for key, values in self.vectors.items()}
        self.clocks = {
            n: np.concatenate([values, rest.clocks[n]]) for n, values in self.clocks.items() if n in rest.clocks
        }


def read_clocks(table: pa.Table, findings: Findings) -> Clocks:
    clocks = {}
    for name in (name for name in CLOCKS if name in table.column_names):
        with contextlib.suppress(ValueError):
            clocks[name] = parquet.to_array(table[name]).astype(np.float64).reshape(len(table))
        if name not in clocks:
            findings.note(f"{name} is not one number a row, so it is ignored.")
    return clocks


def read_episode(
    file: str, rows: Rows, table: pa.Table, clocks: Clocks, keys: list[str], findings: Findings
) -> EpisodeRows:
    """Raises ValueError, naming the row and the column."""
    for name in (name for name in ("frame_index", "index") if name in clocks):
        order = clocks[name][rows]
        values, firsts = np.unique(order, return_index=True)
        if not np.isfinite(order).all() or len(values) == 1:
            continue
        if len(values) == len(order):
            if (np.diff(order) < 0).any():
                findings.note(f"Some rows are out of order, so they are sorted by {name}.")
            rows = rows[firsts]
            break
        if name == "frame_index":
            again = np.setdiff1d(np.arange(len(order)), firsts)[0]
            raise ValueError(f"row {again}, column frame_index: frame {order[again]:g} occurs twice")
    # A slice copies nothing, where `take` alone would join all of a large table's chunks for each episode.
    part = table.slice(rows.min(), rows.max() - rows.min() + 1).take(rows - rows.min())
    kept: Clocks = {name: clocks[name][rows] for name in ("frame_index", "timestamp", "task_index") if name in clocks}
    return EpisodeRows([(file, rows)], {key: _vector(part[key], key) for key in keys}, kept)


def _vector(column: pa.ChunkedArray, key: str) -> NDArray[np.float32]:
    try:
        values = parquet.to_array(column)
    except parquet.Ragged as error:
        raise ValueError(f"row {error.row}, column {key}: {error}") from error
    return as_vectors(values, key)
