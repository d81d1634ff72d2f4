"""Frames kept in a table's column: encoded, as paths, or as nested lists."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from vqtrain.data.frames import memo
from vqtrain.data.frames.frame_file import LONGEST_SIDE, FrameFile, Pixels, check_size
from vqtrain.data.frames.images import arrange_image, cell_digest, decode_image, holds_depths
from vqtrain.data.readers import parquet
from vqtrain.data.readers.source import Source


def can_hold_images(kind: pa.DataType) -> bool:
    is_text_or_bytes = str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary")
    return is_text_or_bytes or parquet.is_image_struct(kind) or bool(parquet.nesting(kind))


def _cells(table: Path, key: str) -> Iterator[Any]:
    """Each row's bytes, path or array, a few rows at a time."""
    with parquet.opened(table) as opened:
        if parquet.count_values(opened, [key]) > opened.metadata.num_rows * 4 * LONGEST_SIDE**2:
            raise ValueError(f"its frames are beyond the limit of {LONGEST_SIDE} pixels a side")
        for batch in opened.iter_batches(batch_size=8, columns=[key], use_threads=False):
            column = batch[key]
            if parquet.is_list(column.type):
                yield from (column.slice(row, 1) for row in range(len(column)))
            else:
                yield from (c.get("bytes") or c.get("path") if isinstance(c, dict) else c for c in column.to_pylist())


@dataclass
class ImageColumn(FrameFile):
    key: str
    source: Source
    declared_shape: list[int | None]
    digests: NDArray[np.uint64]  # per row of the table

    @classmethod
    def open(
        cls,
        source: Source,
        table: str,
        key: str,
        shape: list[int | None],
        frames: dict[int, NDArray[np.int64]],
        is_depth: bool,
    ) -> "ImageColumn":
        path, wanted = source.path(table), np.unique(np.concatenate(list(frames.values())))
        facts = memo.remembered(f"cells of {key}", [path], lambda: _survey(path, key))
        digests, files = facts["digests"].copy(), []
        if facts["has_paths"][0]:
            rows = set(wanted.tolist())
            names = {row: cell for row, cell in enumerate(_cells(path, key)) if row in rows and isinstance(cell, str)}
            source.fetch(sorted(set(names.values()) & set(source.files)))
            present = {row: file for row, name in names.items() if (file := source.path(name)).is_file()}
            files = list(present.values())
            digests[list(present)] = memo.remembered("each", files, lambda: _survey_files(files))["digests"]
        digest = f"{key}{shape}" + memo.digest([path, *files])
        column = cls(path, (0, 0), digest, frames, key, source, shape, digests, is_depth=is_depth)
        first = column.first_frame()
        column.size, column.is_depth = check_size(*first.shape[:2]), is_depth and holds_depths(first)
        return column

    def content(self, episode: int) -> str:
        return f"{self.declared_shape} {xxh3_128_hexdigest(self.digests[self.frames[episode]].tobytes())}"

    def read(self, wanted: NDArray[np.int64], n_threads: int) -> Iterator[tuple[int, Callable[[], Pixels]]]:
        rows = set(wanted.tolist())
        with contextlib.suppress(*parquet.READ_ERRORS):
            for row, cell in zip(range(max(rows) + 1), _cells(self.path, self.key), strict=False):
                if row in rows:
                    yield row, functools.partial(self._pixels, cell)

    def _pixels(self, cell: Any) -> Pixels:
        if isinstance(cell, pa.Array):
            values = parquet.to_array(cell)[0]
            is_flat = values.ndim == 1 and len(self.declared_shape) > 1
            return arrange_image(values.reshape([size or 0 for size in self.declared_shape]) if is_flat else values)
        if isinstance(cell, str) and not self.source.path(cell).is_file():
            raise ValueError(f"the image {cell} is missing")
        if not isinstance(cell, bytes | str):
            raise ValueError("the image is missing")
        return decode_image(self.source.path(cell) if isinstance(cell, str) else cell, self.is_depth)


def _survey(table: Path, key: str) -> memo.Facts:
    digests, has_paths = [], False
    for cell in _cells(table, key):
        has_paths |= isinstance(cell, str)
        if isinstance(cell, pa.Array):
            with contextlib.suppress(parquet.Ragged):  # Reported with its row when the cache is built.
                cell = parquet.to_array(cell)
        digests.append(cell_digest(cell))
    return {"digests": np.array(digests, np.uint64), "has_paths": np.array([has_paths])}


def _survey_files(files: list[Path]) -> memo.Facts:
    return {"digests": np.array([cell_digest(file.read_bytes()) for file in files], np.uint64)}
