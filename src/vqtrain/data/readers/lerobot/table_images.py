"""Frames kept in a table's column: encoded, as paths, or as nested lists."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from vqtrain.data.frames import memo
from vqtrain.data.frames.frame_file import LONGEST_SIDE, FrameFile, Pixels, check_size
from vqtrain.data.readers import parquet
from vqtrain.data.readers.lerobot.source import Source
from vqtrain.errors import UsageError, first_line
from vqtrain.files import refuse_lfs_pointer
from vqtrain.portable.inputs import CHANNEL_COUNTS

_CODECS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM")


def is_image_struct(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def can_hold_images(kind: pa.DataType) -> bool:
    is_text_or_bytes = str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary")
    return is_text_or_bytes or is_image_struct(kind) or bool(parquet.nesting(kind))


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


def _from_file(file: io.BytesIO | Path) -> Pixels:
    if isinstance(file, Path):
        refuse_lfs_pointer(file)
    with Image.open(file, formats=_CODECS) as image:
        check_size(image.height, image.width)
        if image.mode.startswith("I"):
            return np.asarray(np.asarray(image) >> 8, np.uint8)[..., None]
        return np.array(image)[..., None] if image.mode == "F" else np.array(image.convert("RGB"))


def _from_lists(values: Pixels, declared: list[int | None]) -> Pixels:
    if values.ndim == 1 and len(declared) > 1:
        values = values.reshape([size or 0 for size in declared])
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim != 3 or not (values.shape[0] in CHANNEL_COUNTS or values.shape[2] in CHANNEL_COUNTS):
        raise ValueError(f"an array of shape {values.shape} is not an image")
    if values.dtype.kind == "f" and values.max() > 1 and (values == values.round()).all():
        values = values.astype(np.int64)
    values = np.array(values if values.shape[2] in CHANNEL_COUNTS else np.moveaxis(values, 0, 2))
    check_size(*values.shape[:2])
    return values


@dataclass
class ImageColumn(FrameFile):
    key: str
    source: Source
    declared_shape: list[int | None]

    @classmethod
    def open(
        cls, source: Source, table: str, key: str, shape: list[int | None], frames: dict[int, NDArray[np.int64]]
    ) -> "ImageColumn":
        frame_file = cls(source.path(table), (0, 0), "", frames, key, source, shape)
        wanted = set(np.concatenate(list(frames.values())).tolist())

        @functools.cache
        def names() -> list[str]:
            return [
                cell for row, cell in enumerate(_cells(frame_file.path, key)) if row in wanted and isinstance(cell, str)
            ]

        def has_paths() -> memo.Facts:
            return {"any": np.array([any(isinstance(cell, str) for cell in _cells(frame_file.path, key))])}

        files = []
        if memo.remembered(f"paths in {key}", [frame_file.path], has_paths)["any"][0]:
            paths = [source.path(name) for name in names()]
            source.fetch(sorted(set(names()) & set(source.files)))
            files = [path for path in paths if path.is_file()]
        frame_file.digest = f"{key}{shape}" + memo.digest([frame_file.path, *files])
        failure = ValueError("it has no images")
        for _, pixels in frame_file.read(np.array(sorted(wanted)), 1):
            try:
                frame_file.size = check_size(*pixels().shape[:2])
                return frame_file
            except ValueError as error:
                failure = error
        raise failure

    def read(self, wanted: NDArray[np.int64], n_threads: int) -> Iterator[tuple[int, Callable[[], Pixels]]]:
        rows = set(wanted.tolist())
        with contextlib.suppress(*parquet.READ_ERRORS):
            for row, cell in enumerate(_cells(self.path, self.key)):
                if row in rows:
                    yield row, functools.partial(self._pixels, cell)

    def _pixels(self, cell: Any) -> Pixels:
        try:
            if isinstance(cell, pa.Array):
                return _from_lists(parquet.to_array(cell)[0], self.declared_shape)
            if isinstance(cell, bytes):
                return _from_file(io.BytesIO(cell))
            if not isinstance(cell, str):
                raise ValueError("the image is missing")
            if not (path := self.source.path(cell)).is_file():
                raise ValueError(f"the image {cell} is missing")
            return _from_file(path)
        except UsageError:
            raise
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "unknown format" if isinstance(error, UnidentifiedImageError) else first_line(error)
            raise ValueError(f"the image is damaged ({reason})") from error
