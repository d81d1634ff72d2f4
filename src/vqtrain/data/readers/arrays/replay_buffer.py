"""zarr, as Diffusion Policy writes it: each column's episodes end to end under `data`, and `meta/episode_ends`."""

import functools
import itertools
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from vqtrain.data.findings import Findings
from vqtrain.data.readers.arrays.archive import Archive, Column, Episode, kind_of
from vqtrain.data.readers.numbers import rate
from vqtrain.data.readers.parquet import MOST_ROWS
from vqtrain.data.readers.source import FileSource, Source
from vqtrain.errors import UsageError, first_line, import_extra
from vqtrain.files import LARGEST_JSON

_ENDS = "meta/episode_ends"
_METADATA = re.compile(r"(.*)/(\.zarray|zarr\.json)")


def buffers_among(files: list[str]) -> list[str]:
    """The folder of each replay buffer, as a prefix of these files."""
    arrays = [found[1] for file in files if (found := _METADATA.fullmatch(file))]
    return sorted({array.removesuffix(_ENDS) for array in arrays if f"/{array}".endswith(f"/{_ENDS}")})


class _Buffer:
    def __init__(self, source: Source) -> None:
        is_zipped = isinstance(source, FileSource)
        self.zarr = import_extra("zarr", "zarr")
        self.source = source
        self.is_zipped = is_zipped
        self.location = source.path(source.files[0]) if is_zipped else source.root
        if is_zipped:
            with zipfile.ZipFile(self.location) as zipped:
                files = zipped.namelist()
        else:
            files = source.files
        if len(prefixes := buffers_among(files)) != 1:
            several = f"several replay buffers ({', '.join(prefixes)}). Point --dataset.root at one"
            none = f"no {_ENDS}, as a replay buffer of Diffusion Policy has. If it holds another format, unpack it"
            raise UsageError(f"{source.name} has {several if prefixes else none}.")
        self.prefix = prefixes[0]
        self.files = {file for file in files if file.startswith(self.prefix)}
        # Each array's or group's metadata file, by its name in the buffer.
        self.nodes = {found[1].removeprefix(self.prefix): f for f in self.files if (found := _METADATA.fullmatch(f))}
        self._arrays: dict[str, Any] = {}
        if is_zipped:
            self.store = self.zarr.storage.ZipStore(self.location, mode="r")
        else:
            source.fetch(self.files)
            self.paths = {file: source.path(file) for file in self.files}  # Refuses a link that leads outside.
            self.store = self.zarr.storage.LocalStore(self.location, read_only=True)

    def metadata(self, file: str) -> dict[str, Any]:
        if file not in self.files:
            return {}
        path = zipfile.Path(self.location, file) if self.is_zipped else self.paths[file]
        with path.open("rb") as opened:
            content = json.loads(opened.read(LARGEST_JSON))
        return content if isinstance(content, dict) else {}

    def array(self, name: str) -> Any:
        if name not in self._arrays:
            file = self.nodes[name]
            if "pickle" in json.dumps(self.metadata(file)).lower():
                raise ValueError("it is pickled, and reading it would run code")
            version = 2 if file.endswith(".zarray") else 3
            self._arrays[name] = self.zarr.open_array(
                self.store, path=self.prefix + name, mode="r", zarr_format=version
            )
        return self._arrays[name]

    def chunks(self, name: str, rows: range) -> list[str]:
        array = self.array(name)
        first, *others = array.shards or array.chunks
        grid = [range(-(-side // part)) for side, part in zip(array.shape[1:], others, strict=True)]
        places = itertools.product(range(rows.start // first, -(-rows.stop // first)), *grid)
        return [f"{self.prefix}{name}/{array.metadata.encode_chunk_key(place)}" for place in places]

    def files_of(self, name: str, rows: range) -> list[Path]:
        if self.is_zipped:
            return [self.location]
        try:
            end_chunks = self.chunks(_ENDS, range(self.array(_ENDS).shape[0]))
            return [self.paths[file] for file in (self.nodes[name], *end_chunks, *self.chunks(name, rows))]
        except Exception:
            self.read(name, rows, slice(None))  # Raises, and says why.
            raise

    def read(self, name: str, episode: range, part: slice) -> Any:
        rows = episode[part]
        try:
            # zarr would read a missing chunk as zeros.
            missing = [chunk for chunk in self.chunks(name, rows) if chunk not in self.files]
            values = None if missing else self.array(name)[rows.start : rows.stop]
        except Exception as error:  # Each codec raises different errors.
            raise ValueError(f"it cannot be decoded ({first_line(error)})") from error
        if missing:
            raise ValueError(
                f"its chunk {missing[0]} is missing. Copy the dataset again, or if the chunk was all zeros, write it "
                "with write_empty_chunks=True"
            )
        return values


def open_replay_buffer(source: Source, findings: Findings) -> Archive:
    try:
        buffer = _Buffer(source)
        described = {name: buffer.metadata(file) for name, file in sorted(buffer.nodes.items())}
        shapes = {name: tuple(map(int, found["shape"])) for name, found in described.items() if found.get("shape")}
        if len(shapes[_ENDS]) != 1 or not 0 < shapes[_ENDS][0] <= MOST_ROWS:
            raise ValueError(f"{_ENDS} has the shape {shapes[_ENDS]}, and not one number for each episode")
        ends = np.asarray(buffer.read(_ENDS, range(shapes[_ENDS][0]), slice(None)), np.int64)
        attributes = buffer.metadata(f"{buffer.prefix}.zattrs") or buffer.metadata(f"{buffer.prefix}zarr.json")
        fps = rate(attributes.get("attributes", attributes).get("fps"), f"the attribute fps of {source.name}")
    except UsageError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError, zipfile.BadZipFile) as error:
        raise UsageError(f"Cannot read {source.name}: {first_line(error)}. Restore it from a good copy.") from error
    if (np.diff(ends, prepend=0) < 0).any():
        raise UsageError(
            f"{_ENDS} of {source.name} is not increasing, so the episodes cannot be separated. Correct it."
        )

    columns = {name.removeprefix("data/"): shape for name, shape in shapes.items() if name.startswith("data/")}
    if longer := [name for name, shape in columns.items() if shape[0] > ends[-1]]:
        findings.warn(
            f"{', '.join(longer)} of {source.name} continue after row {ends[-1]}, where the last episode ends. Those "
            "rows are left out. This is normal after a recording crashed. If the extra rows are not at the end, the "
            "columns are misaligned."
        )
    spans = [range(start, stop) for start, stop in itertools.pairwise([0, *ends.tolist()])]

    def column(name: str, rows: range) -> Column:
        dtype = str(described[f"data/{name}"].get("dtype", described[f"data/{name}"].get("data_type")))
        shape = columns[name]
        is_numeric = re.match(r"[<>|][biuf]|bool|u?int|float", dtype)
        n_rows = len(range(shape[0])[rows.start : rows.stop])
        read = functools.partial(buffer.read, f"data/{name}", rows)
        kind = kind_of(shape[1:]) if is_numeric else "other"
        files = functools.partial(buffer.files_of, f"data/{name}", rows)
        return Column(kind, (n_rows, *shape[1:]), read, f"{name} {rows}", files)

    episodes = {
        index: Episode(buffer.location, {name: column(name, rows) for name in columns})
        for index, rows in enumerate(spans)
    }
    return Archive(source.name, episodes, fps)
