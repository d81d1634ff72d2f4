"""Reading Parquet files within limits, and Arrow columns as arrays."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from vqtrain.files import refuse_lfs_pointer

MOST_ROWS = 50_000_000
MOST_VALUES = 1_000_000_000
MOST_NESTING = 4
READ_ERRORS = (OSError, ValueError, pa.ArrowException)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    refuse_lfs_pointer(path)
    # Through a file object, so that no path is taken for a URL; buffered, so that images stream.
    with path.open("rb") as file:
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        if table.metadata.num_rows > MOST_ROWS:
            raise ValueError(f"it has more than the limit of {MOST_ROWS:,} rows")
        yield table


def check_values(table: pq.ParquetFile, names: list[str], groups: Iterable[int]) -> None:
    """From the file's footer, before anything is unpacked."""
    chunks = [table.metadata.row_group(g).column(n) for g in groups for n in range(table.metadata.num_columns)]
    fields = [field for field in table.schema_arrow if field.name in names]
    prefixes = tuple(f"{field.name}.{'list.' if is_list(field.type) else ''}" for field in fields)
    if sum(chunk.num_values for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)) > MOST_VALUES:
        raise ValueError(f"it has more than the limit of {MOST_VALUES:,} values")


def _storage(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def is_list(kind: pa.DataType) -> bool:
    return isinstance(_storage(kind), pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_image_struct(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def is_binary(kind: pa.DataType) -> bool:
    return str(kind).removeprefix("large_").removesuffix("_view") == "binary"


def nesting(kind: pa.DataType) -> int | None:
    """How many levels of lists hold a column's numbers. None if it holds something else."""
    depth = 0
    while is_list(kind):
        kind = _storage(kind).value_type
        depth = depth + 1
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return depth if numeric and depth <= MOST_NESTING else None


def to_array(column: pa.Array | pa.ChunkedArray) -> NDArray[np.generic]:
    """A column of numbers, or of nested lists of them, as (rows, ...). A null number becomes NaN."""
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    shape = [len(values)]
    while is_list(values.type):
        values = values.storage if isinstance(values, pa.ExtensionArray) else values
        lengths = np.nan_to_num(values.value_lengths().to_numpy(zero_copy_only=False)).astype(np.int64)
        usual = int(np.sort(lengths)[len(lengths) // 2]) if len(lengths) else 0
        if len(odd := np.flatnonzero(lengths != usual)):
            row = odd[0] * shape[0] // len(lengths)
            raise ValueError(f"row {row} has {lengths[odd[0]]} values where the other rows have {usual}")
        shape.append(usual)
        values = values.flatten()
    if pa.types.is_boolean(values.type):
        values = values.cast(pa.float32())
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)
