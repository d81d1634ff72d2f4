"""A dataset's episodes as columns that have not been read yet."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from vqtrain.data.frames import memo
from vqtrain.data.frames.frame_file import FrameFile, Pixels, check_size
from vqtrain.data.frames.images import arrange_image, cell_digest, decode_image, holds_depths
from vqtrain.portable.inputs import CHANNEL_COUNTS

Kind = Literal["numbers", "frames", "other"]

# Anything smaller is a matrix, such as a camera's pose.
_SMALLEST_SIDE = 8
_VALUES_IN_A_READ = 2**25


def kind_of(row_shape: tuple[int, ...]) -> Kind:
    """Of a column of numbers."""
    sides = [side for side in row_shape if side not in CHANNEL_COUNTS]
    is_image = len(row_shape) in (2, 3) and len(sides) == 2 and min(sides) >= _SMALLEST_SIDE
    return "frames" if is_image else "numbers" if len(row_shape) <= 2 else "other"


@dataclass
class Column:
    kind: Kind
    shape: tuple[int, ...]  # rows first; of encoded images, the rows alone
    # Those rows as an array, or as a list of encoded images. Raises ValueError, saying what is wrong.
    read: Callable[[slice], Any]
    address: str  # where in its files it lies. An episode's number would not do, since another file can change it
    swaps_colours: bool = False  # whether its encoded images hold blue where red belongs


@dataclass
class Episode:
    path: Path
    columns: dict[str, Column] = field(default_factory=dict)  # under the dataset's own names
    sentences: list[str] | str = ""  # each row's task, or that of all
    is_held_out: bool = False
    damage: str = ""  # why it cannot be used


@dataclass
class Archive:
    name: str
    episodes: dict[int, Episode]
    # For an episode and a column, the files that the column lies in. None where nothing shows whether it changed.
    files: Callable[[int, str], list[Path]] | None
    fps: float | None = None  # as it declares
    timestamps_fps: float | None = None


@dataclass
class ColumnFrames(FrameFile):
    """One episode's frames."""

    column: Column

    @classmethod
    def open(cls, archive: Archive, episode: int, name: str, number: int, is_depth: bool) -> "ColumnFrames":
        """`number` is the user's for the episode."""
        path, column = archive.episodes[episode].path, archive.episodes[episode].columns[name]
        frames = cls(path, (0, 0), "", {number: np.arange(column.shape[0])}, column, is_depth=is_depth)
        if len(column.shape) > 2:
            check_size(*sorted(column.shape[1:])[-2:])  # Before a row that large is read.
        topic = f"survey of {column.address} {column.shape} {is_depth}"
        facts = (
            memo.remembered(topic, archive.files(episode, name), frames._survey) if archive.files else frames._survey()
        )
        frames.digest = f"{xxh3_128_hexdigest(facts['digests'].tobytes())} {column.swaps_colours}"
        frames.size, frames.is_depth = check_size(*facts["size"].tolist()), is_depth and bool(facts["has_depths"][0])
        return frames

    def _survey(self) -> memo.Facts:
        digests = [cell_digest(cell) for _, cell in self._cells(np.arange(self.column.shape[0]))]
        first = self.first_frame()
        return {
            "digests": np.array(digests, np.uint64),
            "size": np.array(first.shape[:2]),
            "has_depths": np.array([holds_depths(first)]),
        }

    def content(self, episode: int) -> str:
        return f"column {self.digest}"

    def _cells(self, wanted: NDArray[np.int64]) -> Iterator[tuple[int, Any]]:
        n_rows = int(np.clip(_VALUES_IN_A_READ // np.prod(self.column.shape[1:]), 1, 256))
        for part in np.split(wanted, np.flatnonzero(np.diff(wanted // n_rows)) + 1):
            cells = self.column.read(slice(int(part[0]), int(part[-1]) + 1))
            yield from ((row, cells[row - part[0]]) for row in part.tolist())

    def read(self, wanted: NDArray[np.int64], n_threads: int) -> Iterator[tuple[int, Callable[[], Pixels]]]:
        try:
            yield from ((row, functools.partial(self._pixels, cell)) for row, cell in self._cells(wanted))
        except ValueError:
            return

    def _pixels(self, cell: Any) -> Pixels:
        if isinstance(cell, np.ndarray):
            return arrange_image(cell)
        if not cell:
            raise ValueError("the image is missing")
        pixels = decode_image(cell, self.is_depth)
        return np.ascontiguousarray(pixels[..., ::-1]) if self.column.swaps_colours else pixels
