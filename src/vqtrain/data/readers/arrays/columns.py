"""Presents a table's columns as the columns of an `Archive`."""

import contextlib
import functools
import json
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from vqtrain.data.frames import memo
from vqtrain.data.readers import parquet
from vqtrain.data.readers.arrays.archive import Column, kind_of
from vqtrain.errors import first_line

Timesteps = NDArray[np.int64]


class Table(ABC):
    name: str
    schema: pa.Schema
    n_rows: int
    files: list[Path] | None  # None for a table in memory

    @abstractmethod
    def take(self, column: str, rows: range) -> pa.ChunkedArray:
        """Raises one of parquet.READ_ERRORS."""

    @abstractmethod
    def image_files(self, names: list[str]) -> list[Path]:
        """The files of the images that are stored as paths."""


def _leaves(fields: Any, above: tuple[str, ...] = ()) -> dict[tuple[str, ...], pa.DataType]:
    """The columns, with a struct's members as separate columns."""
    leaves: dict[tuple[str, ...], pa.DataType] = {}
    for field in fields:
        if pa.types.is_struct(field.type) and not parquet.is_image_struct(field.type):
            leaves |= _leaves(field.type, (*above, field.name))
        else:
            leaves[*above, field.name] = field.type
    return leaves


class Columns:
    def __init__(self, table: Table) -> None:
        if repeated := [name for name in table.schema.names if table.schema.names.count(name) > 1]:
            raise ValueError(f"it has the column {repeated[0]} twice")
        self.table = table
        leaves = _leaves(table.schema)
        self.paths = {".".join(path): path for path in leaves}
        self.types = {".".join(path): kind for path, kind in leaves.items()}
        # Episodes' rows may be anywhere, so a numeric column is read once, in full.
        self.whole = functools.cache(lambda name: self._take(name, slice(None)).combine_chunks())
        self._row_shape = functools.cache(self._usual_shape)
        self._frames = functools.cache(self._of_frames)

    def _take(self, name: str, part: slice) -> pa.ChunkedArray:
        top, *members = self.paths[name]
        try:
            column = self.table.take(top, range(self.table.n_rows)[part])
        except parquet.READ_ERRORS as error:
            raise ValueError(f"it cannot be read ({first_line(error)})") from error
        return pc.struct_field(column, members) if members else column

    def clock(self, *names: str) -> NDArray[np.float64] | None:
        """The first of these columns that holds one number per row."""
        for name in (n for n in names if n in self.types and parquet.nesting(self.types[n]) is not None):
            column = self.whole(name)
            with contextlib.suppress(ValueError):
                return parquet.to_array(column).astype(np.float64).reshape(len(column))
        return None

    def feature(self, name: str) -> dict[str, Any]:
        """The column's feature description from `datasets`."""
        try:
            described = json.loads(self.table.schema.metadata[b"huggingface"])["info"]["features"]
            return dict(functools.reduce(lambda node, key: node[key], self.paths[name], described))
        except (TypeError, KeyError, ValueError):
            return {}

    def _usual_shape(self, name: str) -> tuple[int, ...]:
        """Arrow's lists do not declare their length, so take the most common shape of a few rows."""
        shapes = [(0,)] * 5
        for place, row in enumerate(np.linspace(0, self.table.n_rows - 1, len(shapes), dtype=int)):
            with contextlib.suppress(ValueError):
                shapes[place] = parquet.to_array(self._take(name, slice(row, row + 1))).shape[1:]
        return max(shapes, key=shapes.count)

    def column(self, name: str, rows: Timesteps, frame_shape: tuple[int, ...] | None = None) -> Column:
        """`frame_shape` is the declared shape, for a column that is known to be a camera."""
        kind = self.types[name]
        is_numeric = parquet.nesting(self.types[name]) is not None
        shape = self._row_shape(name) if is_numeric else ()
        is_image = parquet.is_image_struct(kind) and self.feature(name).get("_type", "Image") == "Image"
        is_image |= (parquet.is_binary(kind) or self._names_images(name)) and bool(
            re.search("image|img|rgb|cam|depth", name)
        )
        if frame_shape is not None or is_image or kind_of(shape) == "frames":
            whole = self._frames(name, frame_shape if frame_shape and len(shape) == 1 else shape)
            return Column("frames", (len(rows), *whole.shape[1:]), whole.read, name, part_of=(whole, rows))

        def read(part: slice) -> NDArray[Any]:
            return parquet.to_array(self.whole(name).take(rows[part]))

        return Column(kind_of(shape) if is_numeric else "other", (len(rows), *shape), read, name)

    def _names_images(self, name: str) -> bool:
        is_text = pa.types.is_string(self.types[name]) or pa.types.is_large_string(self.types[name])
        return is_text and bool(re.search(r"\.(png|jpe?g|webp|bmp|tiff?)$", str(self.whole(name)[0]), re.IGNORECASE))

    def _cells(self, name: str, part: slice) -> list[bytes | str | None]:
        cells = self._take(name, part).to_pylist()
        return [cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell for cell in cells]

    def _of_frames(self, name: str, shape: tuple[int, ...]) -> Column:
        def read(part: slice) -> Any:
            if shape:
                return parquet.to_array(self._take(name, part)).reshape(-1, *shape)
            return [self._image(cell) if isinstance(cell, str) else cell for cell in self._cells(name, part)]

        def list_names() -> memo.Facts:
            parts = (slice(start, start + 256) for start in range(0, 0 if shape else self.table.n_rows, 256))
            names = [cell for part in parts for cell in self._cells(name, part) if isinstance(cell, str)]
            return {"names": np.frombuffer(json.dumps(names).encode(), np.uint8)}

        def files() -> list[Path]:
            names = json.loads(memo.remembered(f"images of {name}", tables, list_names)["names"].tobytes())
            return tables + [file for file in self.table.image_files(names) if file.is_file()]

        tables = self.table.files or []
        return Column("frames", (self.table.n_rows, *shape), read, name, files if tables else None)

    def _image(self, name: str) -> bytes | None:
        [file] = self.table.image_files([name])
        return file.read_bytes() if file.is_file() else None
