"""Plain tables with a column of episodes: a Hugging Face `Dataset`, in memory or saved, or Parquet files."""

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
from xxhash import xxh3_128_hexdigest

from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.readers import parquet
from vqtrain.data.readers.arrays.archive import Archive, Column, Episode, kind_of
from vqtrain.data.readers.numbers import LARGEST_EPISODE_NUMBER
from vqtrain.errors import UsageError, first_line

Rows = NDArray[np.int64]

_EPISODE = re.compile(r"(episode|ep|traj|trajectory|demo)(_?(index|idx|id|number))?")
_STEPS = ("frame_index", "frame_idx", "step_index", "step_idx", "step_id", "step", "timestep", "frame_id", "t", "index")
_SENTENCES = ("task", "language_instruction", "instruction", "prompt")


class Table(ABC):
    name: str
    schema: pa.Schema
    n_rows: int
    files: list[Path] | None  # None for a table in memory

    @abstractmethod
    def take(self, column: str, rows: Rows) -> pa.ChunkedArray:
        """Raises one of parquet.READ_ERRORS."""

    @abstractmethod
    def image_file(self, path: str) -> Path:
        """The file that an image without bytes names."""


def _leaves(fields: Any, above: tuple[str, ...] = ()) -> dict[tuple[str, ...], pa.DataType]:
    """The columns, with a struct's members as columns of their own."""
    leaves: dict[tuple[str, ...], pa.DataType] = {}
    for field in fields:
        if pa.types.is_struct(field.type) and not parquet.is_image_struct(field.type):
            leaves |= _leaves(field.type, (*above, field.name))
        else:
            leaves[*above, field.name] = field.type
    return leaves


class _Columns:
    def __init__(self, table: Table) -> None:
        self.table, leaves = table, _leaves(table.schema)
        self.paths = {".".join(path): path for path in leaves}
        self.types = {".".join(path): kind for path, kind in leaves.items()}
        self._row_shapes = functools.cache(self._row_shape)

    def take(self, name: str, rows: Rows) -> pa.ChunkedArray:
        top, *members = self.paths[name]
        try:
            column = self.table.take(top, rows)
        except parquet.READ_ERRORS as error:
            raise ValueError(f"it cannot be read ({first_line(error)})") from error
        return pc.struct_field(column, members) if members else column

    def whole(self, name: str) -> pa.ChunkedArray:
        try:
            return self.take(name, np.arange(self.table.n_rows))
        except ValueError as error:
            raise UsageError(f"{self.table.name}, column {name}: {error}. Restore it from a good copy.") from error

    def clock(self, *names: str) -> NDArray[np.float64] | None:
        for name in (name for name in names if name in self.types and parquet.nesting(self.types[name]) == 0):
            return parquet.to_array(self.whole(name)).astype(np.float64)
        return None

    def feature(self, name: str) -> dict[str, Any]:
        """What `datasets` says that a column is."""
        try:
            described = json.loads(self.table.schema.metadata[b"huggingface"])["info"]["features"]
            return dict(functools.reduce(lambda node, key: node[key], self.paths[name], described))
        except (TypeError, KeyError, ValueError):
            return {}

    def _images(self, name: str, rows: Rows, part: slice) -> list[bytes | None]:
        cells = self.take(name, rows[part]).to_pylist()
        return [self._image(cell) if isinstance(cell, dict) else cell for cell in cells]

    def _image(self, cell: dict[str, Any]) -> Any:
        if cell.get("bytes") or not cell.get("path"):
            return cell.get("bytes")
        try:
            return self.table.image_file(cell["path"]).read_bytes()
        except OSError as error:
            raise ValueError(f"the image {cell['path']} cannot be read ({error.strerror})") from error

    def _arrays(self, name: str, rows: Rows, part: slice) -> NDArray[Any]:
        try:
            return parquet.to_array(self.take(name, rows[part]))
        except parquet.Ragged as error:
            raise ValueError(f"row {part.start + error.row} {error}") from error

    def _row_shape(self, name: str) -> tuple[int, ...]:
        """Arrow's lists do not declare their length, so it is the usual one of a few rows."""
        shapes = []
        for row in np.linspace(0, self.table.n_rows - 1, 5).astype(int):
            try:
                shapes.append(parquet.to_array(self.take(name, row[None])).shape[1:])
            except ValueError:
                shapes.append((0,))
        return max(shapes, key=shapes.count)

    def column(self, name: str, rows: Rows) -> Column:
        kind, address = self.types[name], f"{name} {xxh3_128_hexdigest(rows.tobytes())}"
        if parquet.nesting(kind) is not None:
            shape = self._row_shapes(name)
            return Column(kind_of(shape), (len(rows), *shape), functools.partial(self._arrays, name, rows), address)
        is_image = parquet.is_image_struct(kind) and self.feature(name).get("_type", "Image") == "Image"
        is_image |= "binary" in str(kind) and bool(re.search("image|img|rgb|cam|depth", name))
        return Column(
            "frames" if is_image else "other", (len(rows),), functools.partial(self._images, name, rows), address
        )


def open_table(table: Table, findings: Findings) -> Archive:
    columns = _Columns(table)
    if not table.n_rows:
        raise UsageError(f"{table.name} has no rows. Check how it was filtered.")
    if len(set(table.schema.names)) < len(table.schema.names):
        raise UsageError(f"{table.name} has two columns of one name: {', '.join(table.schema.names)}. Drop one.")
    owner = min(filter(_EPISODE.fullmatch, columns.types), key=lambda name: name != "episode_index", default=None)
    if not owner:
        raise UsageError(
            f"{table.name} has no column that tells its episodes apart. It has: {', '.join(columns.types)}. "
            "Name that column episode_index, as with Dataset.rename_column."
        )
    steps, times, sentences = columns.clock(*_STEPS), columns.clock("timestamp"), _sentences(columns)
    names = [name for name in columns.types if name not in (owner, "timestamp", "task_index", *_STEPS, *_SENTENCES)]
    if films := [name for name in names if columns.feature(name).get("_type") == "Video"]:
        findings.warn(f"Videos in a table are not read: {', '.join(films)}. Store each row's frame as an Image.")

    episodes, uneven, periods, clock = {}, [], [np.zeros(0)], times if steps is None else steps
    for index, rows in _rows_by_episode(columns, owner, findings).items():
        order, damage = rows if clock is None else clock[rows], ""
        if clock is None and rows[-1] - rows[0] >= len(rows):
            damage = "its rows lie apart, and no frame_index or timestamp tells their order"
        elif len(np.unique(order[np.isfinite(order)])) < len(rows):
            damage = "a step or a timestamp is missing, or occurs twice"
        rows = rows[np.argsort(order, kind="stable")]
        uneven += [index] if steps is not None and len(set(np.diff(steps[rows]))) > 1 and not damage else []
        periods += [] if times is None else [np.diff(times[rows])]
        told = "" if sentences is None else sentences[rows].tolist()
        episodes[index] = Episode(Path(table.name), {n: columns.column(n, rows) for n in names}, told, damage=damage)
    if uneven:
        findings.warn(
            f"Steps are missing from {name_episodes(uneven)} of {table.name}. The rows on either side are taken as "
            "consecutive; if the robot moved in between, filter whole episodes instead."
        )
    period = np.median(np.concatenate(periods)) if sum(map(len, periods)) else 0
    # Any other period shows that the timestamps are not in seconds.
    fps = float(f"{1 / period:.3g}") if 0.001 <= period < 1 else None
    files = table.files
    return Archive(table.name, episodes, None if files is None else lambda e, name: files, timestamps_fps=fps)


def _rows_by_episode(columns: _Columns, name: str, findings: Findings) -> dict[int, Rows]:
    column = columns.whole(name)
    column = pc.list_flatten(column) if parquet.is_list(column.type) else column
    if len(column) != columns.table.n_rows or column.null_count or pa.types.is_nested(column.type):
        raise UsageError(f"{columns.table.name}: {name} is not one value in every row. Fill it in, or drop those rows.")
    values = column.to_numpy()
    distinct, firsts, places = np.unique(values, return_index=True, return_inverse=True)
    if values.dtype.kind in "iuf" and ((values >= 0) & (values <= LARGEST_EPISODE_NUMBER) & (values % 1 == 0)).all():
        numbers = distinct.astype(np.int64)
    else:
        findings.note(
            f"{name} holds no small whole numbers, so episodes are numbered in the order in which they appear."
        )
        numbers = np.argsort(np.argsort(firsts))
    groups = np.split(np.argsort(places, kind="stable"), np.cumsum(np.bincount(places))[:-1])
    return dict(sorted(zip(numbers.tolist(), groups, strict=True), key=lambda pair: pair[0]))


def _sentences(columns: _Columns) -> NDArray[np.object_] | None:
    for name in (name for name in (*_SENTENCES, "task_index") if name in columns.types):
        labels = dict(enumerate(columns.feature(name).get("names") or []))
        values = [value[0] if isinstance(value, list) and value else value for value in columns.whole(name).to_pylist()]
        texts = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]
        numbered = [labels.get(text, f"task {text}") if isinstance(text, int) else text for text in texts]
        return np.array([text if isinstance(text, str) else "" for text in numbered], object)
    return None
