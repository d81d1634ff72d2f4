"""Where plain tables come from: `datasets`, or Parquet files."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from vqtrain.data.findings import Findings
from vqtrain.data.readers import parquet
from vqtrain.data.readers.arrays.columns import Table
from vqtrain.data.readers.source import Source
from vqtrain.errors import UsageError, first_line
from vqtrain.files import read_json

SAVED = "state.json"
SAVED_SPLITS = "dataset_dict.json"


class HuggingFaceTable(Table):
    """A `Dataset` as its user sees it: filtered, mapped and in its order. `source` is where it was saved."""

    def __init__(self, dataset: Any, source: Source | None = None) -> None:
        import datasets

        if not isinstance(dataset, datasets.Dataset):
            raise UsageError(
                f"dataset must be a datasets.Dataset, not {type(dataset).__name__}. For a DatasetDict, pass one split, "
                "as in dataset['train']. For a folder, use --dataset.root."
            )
        if dataset.format["type"] == "custom":
            raise UsageError("The dataset's transform would not be applied. Use Dataset.map instead of with_transform.")
        self.source = source
        self.name = source.name if source else "the Dataset in memory"
        self.schema = dataset.features.arrow_schema
        self.n_rows = len(dataset)
        self.files = [Path(file["filename"]) for file in dataset.cache_files] if source else None
        self._columns = {name: dataset.select_columns(name).with_format("arrow") for name in dataset.column_names}

    def take(self, column: str, rows: range) -> pa.ChunkedArray:
        return self._columns[column][rows.start : rows.stop][column]

    def image_files(self, names: list[str]) -> list[Path]:
        return list(map(self.source.path if self.source else Path, names))


def open_saved(source: Source, findings: Findings) -> Table:
    """A folder from `save_to_disk`."""
    import datasets

    prefix = ""
    if SAVED_SPLITS in source.files:
        splits = [file.removesuffix(f"/{SAVED}") for file in source.files if re.fullmatch(rf"[^/]+/{SAVED}", file)]
        if "train" not in splits and len(splits) != 1:
            raise UsageError(
                f"{source.name} has the splits {splits}, and none named train. Point --dataset.root at one."
            )
        prefix = "train/" if "train" in splits else f"{splits[0]}/"
        if others := [split for split in splits if f"{split}/" != prefix]:
            findings.note(f"Only the train split is read, and not {', '.join(others)}.")
    source.fetch([file for file in source.files if file.startswith(prefix)])
    parts = []
    try:
        names = [prefix + entry["filename"] for entry in read_json(source.path(prefix + SAVED))["_data_files"]]
    except (KeyError, TypeError) as error:
        raise UsageError(f"{source.path(prefix + SAVED)} lists no data files. Save the dataset again.") from error
    # File by file, since load_from_disk takes a path for a URL, and would open whatever state.json names.
    for path in map(source.path, names):
        try:
            parts.append(datasets.Dataset.from_file(str(path)))
        except parquet.READ_ERRORS as error:
            raise UsageError(f"Cannot read {path}: {first_line(error)}. Restore it from a good copy.") from error
    if not parts:
        raise UsageError(f"{source.name} has no rows. Check how it was filtered.")
    return HuggingFaceTable(datasets.concatenate_datasets(parts), source)


def open_parquet(source: Source, names: list[str], findings: Findings) -> Table:
    training = [name for name in names if re.search(r"(?<![a-z])train(?![a-z])", name)] or names
    if others := [name for name in names if name not in training]:
        findings.note(f"Only the train split is read, and not {len(others)} file(s) such as {others[0]}.")
    source.fetch(training)
    return ParquetTable(source, training)


# Few, since a group of images is large.
@functools.lru_cache(4)
def _read_group(table: "ParquetTable", column: str, group: int) -> pa.ChunkedArray:
    path, place = table.groups[group]
    with parquet.opened(path) as file:
        parquet.check_values(file, [column], [place])
        return file.read_row_group(place, [column], use_threads=False)[column]


class ParquetTable(Table):
    """Files of one schema, end to end, read a row group at a time."""

    def __init__(self, source: Source, names: list[str]) -> None:
        self.source = source
        self.name = source.name
        self.files = [source.path(name) for name in names]
        self.groups = list[tuple[Path, int]]()
        sizes = [0]
        schemas = {}
        for path in self.files:
            try:
                with parquet.opened(path) as file:
                    schemas[path] = file.schema_arrow
                    self.groups += [(path, group) for group in range(file.num_row_groups)]
                    sizes += [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            except parquet.READ_ERRORS as error:
                # An episode may continue in the next file, so the other files' episodes may be incomplete too.
                raise UsageError(f"Cannot read {path}: {first_line(error)}. Restore it, or move it away.") from error
        self.schema = schemas[self.files[0]]
        self._edges = np.cumsum(sizes)
        self.n_rows = int(self._edges[-1])
        for path, schema in schemas.items():
            if {field.name: field.type for field in schema} != {field.name: field.type for field in self.schema}:
                raise UsageError(f"{path} has different columns or types than {self.files[0]}. Move one of them away.")

    def take(self, column: str, rows: range) -> pa.ChunkedArray:
        first, last = np.searchsorted(self._edges, [rows[0], rows[-1]], side="right") - 1
        chunks = [chunk for group in range(first, last + 1) for chunk in _read_group(self, column, group).chunks]
        return pa.chunked_array(chunks).slice(rows.start - self._edges[first], len(rows))

    def image_files(self, names: list[str]) -> list[Path]:
        self.source.fetch(names)
        return list(map(self.source.path, names))
