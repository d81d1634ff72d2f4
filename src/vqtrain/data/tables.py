"""The frame tables of one dataset, read as episodes of checked numbers."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from vqtrain.data import parquet
from vqtrain.data.findings import Findings, brief
from vqtrain.data.metadata import LARGEST_EPISODE_NUMBER, Metadata, numbers_in_name, table_files
from vqtrain.data.selection import Columns, EpisodeChoice
from vqtrain.data.source import Source
from vqtrain.errors import UsageError, first_line

WIDEST_VECTOR = 10_000
_LARGEST_VALUE = 1e15

Rows = NDArray[np.int64]


@dataclass
class Episode:
    index: int  # in its own dataset
    places: list[tuple[str, Rows]]  # the tables that hold it, each with its rows there, in order
    vectors: dict[str, NDArray[np.float32]]
    timestamps: NDArray[np.float64] | None
    frame_range: tuple[float, float] | None

    def __len__(self) -> int:
        return sum(len(rows) for _, rows in self.places)


class TableReader:
    """Reads the chosen episodes, and opens no table that is known to hold none of them."""

    def __init__(self, source: Source, metadata: Metadata, choice: EpisodeChoice, findings: Findings) -> None:
        self.source, self.metadata, self.choice, self.findings = source, metadata, choice, findings
        self.files = table_files(source, metadata)
        self.episodes: dict[int, Episode] = {}
        self.schemas: dict[str, pa.Schema] = {}
        self.columns: Columns | None = None
        # The length of every episode that is known of, chosen or not; 0 where it is unknown.
        self.lengths = {episode: int(metadata.about(episode, "length") or 0) for episode in metadata.episodes}
        self._rows_seen: Counter[int] = Counter()

    def read(self, choose_columns: Callable[[pa.Schema], Columns]) -> None:
        if not self.files:
            raise UsageError(
                f"{self.source.name} is empty: it has no Parquet tables in data/. Record or download them."
            )
        said_to_hold = defaultdict(set)
        for episode in self.metadata.episodes:
            said_to_hold[self.metadata.file_numbers(episode, "data")].add(episode)
        named = {file: self.metadata.episode_in_name(file, "data_path") for file in self.files}
        expected = {f: said_to_hold[numbers_in_name(f)] if e is None else {e} for f, e in named.items()}
        self.lengths = {episode: 0 for episode in named.values() if episode is not None} | self.lengths

        likely = [f for f in self.files if not expected[f] or any(episode in self.choice for episode in expected[f])]
        self.source.fetch(likely)
        for file in likely:
            self._read_file(file, named[file], expected[file], choose_columns)
        # The table of episodes may be wrong about where one lies.
        for file in self.files:
            if named[file] is None and file not in likely and self._missing():
                self.source.fetch([file])
                self._read_file(file, None, set(), choose_columns)
        if missing := self._missing():
            self._problem(
                f"{self.source.name} lists {brief(missing)}, but the table with the rows is missing.", *missing
            )
        self._check_widths()
        self._compare_with_metadata()
        self.lengths |= self._rows_seen
        self.episodes = {index: self.episodes[index] for index in sorted(self.episodes) if not self._is_bad(index)}

    def _is_bad(self, episode: int) -> bool:
        return self.choice.offset + episode in self.findings.bad_episodes

    def _missing(self) -> list[int]:
        return [e for e in self.lengths if e in self.choice and e not in self.episodes and not self._is_bad(e)]

    def _problem(self, text: str, *episodes: int) -> None:
        self.findings.problem(text, [self.choice.offset + episode for episode in episodes])

    def _read_file(
        self, file: str, named: int | None, expected: set[int], choose_columns: Callable[[pa.Schema], Columns]
    ) -> None:
        path = self.source.path(file)
        try:
            with parquet.opened(path) as opened:
                schema = self.schemas[file] = opened.schema_arrow
                if not opened.metadata.num_rows and not expected:
                    return
                if not opened.metadata.num_rows:
                    raise ValueError("it is empty")
                self.columns = self.columns or choose_columns(schema)
                numeric = [field.name for field in schema if parquet.nesting(field.type) is not None]
                if lacking := [key for key in self.columns.all if key not in numeric]:
                    raise ValueError(f"it has no numeric column {lacking[0]}")
                clock = [name for name in ("episode_index", "frame_index", "timestamp") if name in numeric]
                table = parquet.read_columns(opened, self.columns.all + clock)
            clocks = {name: parquet.to_array(table[name]).astype(np.float64).reshape(len(table)) for name in clock}
            owners = self._owners(clocks, len(table), named, expected)
        except UsageError:
            raise
        except parquet.READ_ERRORS as error:
            wanted = [episode for episode in expected if episode in self.choice]
            self._problem(
                f"{path}{f' ({brief(wanted)})' if wanted else ''} cannot be read: {first_line(error)}.", *wanted
            )
            return
        order = np.argsort(owners, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            episode = int(owners[rows[0]])
            self._rows_seen[episode] += len(rows)
            if episode in self.choice:
                try:
                    self._add(self._read_episode(episode, file, rows, table, clocks))
                except ValueError as error:
                    self._problem(f"{path}, episode {episode}, {error}.", episode)

    def _owners(
        self, clocks: dict[str, NDArray[np.float64]], n_rows: int, named: int | None, expected: set[int]
    ) -> Rows:
        """The episode of each row."""
        column = clocks.get("episode_index")
        if named is not None and (column is None or len(np.unique(column)) == 1):
            if column is not None and column[0] != named:
                self.findings.note(
                    "episode_index disagrees with the files' names, which are trusted, as videos share them."
                )
            return np.full(n_rows, named)
        if column is not None:
            if len(
                bad := np.flatnonzero(
                    ~((column >= 0) & (column <= LARGEST_EPISODE_NUMBER) & (np.floor(column) == column))
                )
            ):
                raise ValueError(f"row {bad[0]}, column episode_index holds {column[bad[0]]}")
            return column.astype(np.int64)
        self.findings.note("There is no episode_index column, so episodes are told apart by their lengths or clocks.")
        clock = clocks.get("frame_index", clocks.get("timestamp"))
        if clock is not None:
            restarts: Rows = np.concatenate([[0], np.cumsum(np.diff(clock) < 0)])
            if restarts[-1] + 1 == len(expected):
                return np.array(sorted(expected))[restarts]
            if not expected:
                return restarts + max(self._rows_seen, default=-1) + 1
        lengths = [self.lengths[episode] for episode in sorted(expected)]
        if sum(lengths) != n_rows:
            raise ValueError("it has no episode_index column, and nothing else tells where its episodes end")
        return np.repeat(sorted(expected), lengths)

    def _read_episode(
        self, index: int, file: str, rows: Rows, table: pa.Table, clocks: dict[str, NDArray[np.float64]]
    ) -> Episode:
        frame_range = None
        if "frame_index" in clocks and np.isfinite(frames := clocks["frame_index"][rows]).all():
            if len(np.unique(frames)) == len(frames):
                if (np.diff(frames) < 0).any():
                    self.findings.note("Some rows are out of order, so they are sorted by frame_index.")
                    rows = rows[np.argsort(frames)]
                frame_range = (frames.min(), frames.max())
            elif frames.min() < frames.max():
                again = np.setdiff1d(np.arange(len(frames)), np.unique(frames, return_index=True)[1])[0]
                raise ValueError(f"row {again}, column frame_index: frame {frames[again]:g} occurs twice")
        # A slice copies nothing, where `take` would join all of a large table's chunks for each episode.
        part = table.slice(rows.min(), rows.max() - rows.min() + 1).take(rows - rows.min())
        vectors = {key: _vector(part[key], key) for key in (self.columns.all if self.columns else [])}
        timestamps = clocks["timestamp"][rows] if "timestamp" in clocks else None
        return Episode(index, [(file, rows)], vectors, timestamps, frame_range)

    def _add(self, part: Episode) -> None:
        """Keep an episode, or join it to its beginning in an earlier table."""
        first = self.episodes.setdefault(part.index, part)
        if first is part:
            return
        if not (first.frame_range and part.frame_range and first.frame_range[1] < part.frame_range[0]):
            raise ValueError(f"is also in {first.places[0][0]}; remove the stale file")
        first.places += part.places
        first.frame_range = (first.frame_range[0], part.frame_range[1])
        first.vectors = {key: np.concatenate([values, part.vectors[key]]) for key, values in first.vectors.items()}
        both = first.timestamps is not None and part.timestamps is not None
        first.timestamps = np.concatenate([np.asarray(first.timestamps), np.asarray(part.timestamps)]) if both else None

    def _check_widths(self) -> None:
        for key in self.columns.all if self.columns and self.episodes else []:
            widths = {index: episode.vectors[key].shape[1] for index, episode in self.episodes.items()}
            usual = Counter(widths.values()).most_common(1)[0][0]
            for index in (index for index, width in widths.items() if width != usual):
                path = self.source.root / self.episodes[index].places[0][0]
                self._problem(
                    f"{path}, episode {index}, column {key}: {widths[index]} values a row, not {usual}.", index
                )
            if np.prod([size or 0 for size in self.metadata.shape(key)] or [0]) != usual:
                self.findings.note(
                    f"{key} has {usual} values a row, which the metadata does not say. The data is trusted."
                )

    def _compare_with_metadata(self) -> None:
        template = self.metadata.template("data_path")
        if not (template and template.fullmatch(self.files[0])):
            self.findings.note("data_path describes no file, so the tables that are there are used.")
        if self.metadata.episodes and (off := [e for e, n in self._rows_seen.items() if self.lengths.get(e) != n]):
            self.findings.note(f"The table of episodes is wrong or silent about {brief(off)}. The data is trusted.")
        if len(self.schemas) == len(self.files):
            totals = {"total_episodes": len(self._rows_seen), "total_frames": self._rows_seen.total()}
            for name, total in totals.items():
                if self.metadata.info.get(name, total) != total and not self.findings.problems:
                    self.findings.note(
                        f"{name} is {self.metadata.info[name]}, but the data has {total}, which is trusted."
                    )


def _vector(column: pa.ChunkedArray, key: str) -> NDArray[np.float32]:
    try:
        values = parquet.to_array(column)
    except parquet.Ragged as error:
        raise ValueError(f"row {error.row}, column {key}: {error}") from error
    if not 0 < values[0].size <= WIDEST_VECTOR:
        raise ValueError(
            f"column {key}: a row has {values[0].size:,} values, and the limits are 1 to {WIDEST_VECTOR:,}"
        )
    wide = values.reshape(len(values), -1).astype(np.float64)
    if len(bad := np.argwhere(~(np.abs(wide) <= _LARGEST_VALUE))):
        row, position = bad[0]
        found = (
            "NaN or null" if np.isnan(wide[row, position]) else f"{wide[row, position]:g}".replace("inf", "infinity")
        )
        raise ValueError(f"row {row}, column {key}[{position}]: {found} is not a usable number")
    return wide.astype(np.float32)
