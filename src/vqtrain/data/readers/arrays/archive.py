"""A dataset's episodes as columns that have not been read yet."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from vqtrain.config.features import Size
from vqtrain.data.frames import memo
from vqtrain.data.frames.frame_file import Decoded, FrameFile, Pixels, check_size
from vqtrain.data.frames.images import arrange_image, cell_digest, decode_image, holds_depths
from vqtrain.runtime.inputs import CHANNEL_COUNTS

Kind = Literal["numbers", "frames", "other"]

# Anything smaller is a matrix, such as a camera's pose.
_SMALLEST_SIDE = 8
_VALUES_IN_A_READ = 2**25


def kind_of(row_shape: tuple[int, ...]) -> Kind:
    """The kind of a numeric column whose rows have this shape."""
    sides = [side for side in row_shape if side not in CHANNEL_COUNTS]
    is_image = len(row_shape) in (2, 3) and len(sides) == 2 and min(sides) >= _SMALLEST_SIDE
    if is_image:
        return "frames"
    return "numbers" if len(row_shape) <= 2 else "other"


@dataclass(eq=False)
class Column:
    kind: Kind
    shape: tuple[int, ...]  # rows first; for encoded images, only the rows
    # Reads those rows as an array, or as a list of encoded images. Raises ValueError, saying what is wrong.
    read: Callable[[slice], Any]
    address: str  # its location in its files. Not the episode number, which changes when other files do
    # Every file that holds its content. None if changes cannot be detected.
    files: Callable[[], list[Path]] | None = None
    swaps_colours: bool = False  # whether its encoded images hold blue where red belongs
    # For images in a table: the column of all episodes, and this one's rows in it. It is then read in one pass.
    part_of: tuple["Column", NDArray[np.int64]] | None = None

    @property
    def holds_numbers(self) -> bool:
        """Also true of a grid, such as a tactile sensor's, which may look like an image."""
        return self.kind == "numbers" or len(self.shape) > 2

    def whole(self) -> NDArray[Any]:
        column, rows = self.part_of or (self, np.arange(self.shape[0]))
        return np.asarray(column.read(slice(int(rows.min()), int(rows.max()) + 1))[rows - rows.min()])


@dataclass
class Episode:
    path: Path
    columns: dict[str, Column] = field(default_factory=dict)  # under the dataset's own names
    sentences: list[str] | str = ""  # each timestep's task, or one task for all
    is_held_out: bool = False
    damage: str = ""  # why it cannot be used
    is_success: bool | None = None
    is_discarded: bool = False

    def clock(self, *names: str) -> NDArray[np.float64] | None:
        """The first of these columns that holds one number per row."""
        for column in (self.columns[name] for name in names if name in self.columns):
            with contextlib.suppress(ValueError):
                if column.kind == "numbers" and math.prod(column.shape[1:]) == 1:
                    return np.asarray(column.read(slice(0, column.shape[0])), np.float64).ravel()
        return None


@dataclass
class Archive:
    name: str
    episodes: dict[int, Episode]
    fps: float | None = None  # as the dataset declares it


@dataclass
class ColumnFrames(FrameFile):
    column: Column
    digests: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))  # per row of the column

    @classmethod
    def open(cls, path: Path, column: Column, frames: dict[int, NDArray[np.int64]], is_depth: bool) -> "ColumnFrames":
        opened = cls(path, (0, 0), "", frames, column, is_depth=is_depth)
        if len(column.shape) > 2:
            check_size(*sorted(column.shape[1:])[-2:])  # Before a row that large is read.
        topic = f"cells of {column.address} {column.shape}"
        facts = memo.remembered(topic, column.files(), opened._survey) if column.files else opened._survey()
        opened.digests = facts["digests"]
        first = opened.first_frame()
        opened.size = check_size(*first.shape[:2])
        opened.is_depth = is_depth and holds_depths(first)
        return opened

    def _survey(self) -> memo.Facts:
        cells = self._cells(np.arange(self.column.shape[0]))
        return {"digests": np.array([cell_digest(cell) for _, cell in cells], np.uint64)}

    def content(self, episode: int) -> str:
        return f"{xxh3_128_hexdigest(self.digests[self.frames[episode]].tobytes())} {self.column.swaps_colours}"

    def identity(self, episode: int) -> bytes:
        by_content = self.content(episode).encode() + np.arange(len(self.frames[episode])).tobytes()
        return super().identity(episode) if self.digest else by_content

    def _cells(self, wanted: NDArray[np.int64]) -> Iterator[tuple[int, Any]]:
        n_rows = int(np.clip(_VALUES_IN_A_READ // np.prod(self.column.shape[1:]), 1, 256))
        for part in np.split(wanted, np.flatnonzero(np.diff(wanted // n_rows)) + 1):
            cells = self.column.read(slice(int(part[0]), int(part[-1]) + 1))
            yield from ((row, cells[row - part[0]]) for row in part.tolist())

    def read(self, wanted: NDArray[np.int64], n_threads: int, size: Size | None = None) -> Decoded:
        with contextlib.suppress(ValueError):
            yield from ((row, functools.partial(self._pixels, cell)) for row, cell in self._cells(wanted))

    def _pixels(self, cell: Any) -> Pixels:
        if isinstance(cell, np.ndarray):
            return arrange_image(cell)
        if not cell:
            raise ValueError("the image is missing")
        pixels = decode_image(cell, self.is_depth)
        return np.ascontiguousarray(pixels[..., ::-1]) if self.column.swaps_colours else pixels
