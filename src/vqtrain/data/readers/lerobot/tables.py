"""The frame tables of one dataset: which to open, and which episode each row belongs to."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.readers.arrays.archive import Episode
from vqtrain.data.readers.arrays.columns import Columns, Timesteps
from vqtrain.data.readers.arrays.table_sources import ParquetTable
from vqtrain.data.readers.lerobot.metadata import Metadata, numbers_in_name, table_files
from vqtrain.data.readers.numbers import LARGEST_EPISODE_NUMBER
from vqtrain.data.readers.selection import EpisodeChoice
from vqtrain.data.readers.source import Source
from vqtrain.errors import UsageError, first_line


class TableReader:
    """Finds the chosen episodes' rows, and opens no table that is known to hold none of them."""

    def __init__(self, source: Source, metadata: Metadata, choice: EpisodeChoice, findings: Findings) -> None:
        self.source = source
        self.metadata = metadata
        self.choice = choice
        self.findings = findings
        self.files = table_files(source, metadata, findings)
        self.episodes: dict[int, Episode] = {}
        self.places: dict[int, tuple[Columns, Timesteps]] = {}
        # The length of every known episode, chosen or not; 0 where it is unknown.
        self.lengths = {episode: int(metadata.about(episode, "length") or 0) for episode in metadata.episodes}
        self._rows_seen: Counter[int] = Counter()
        self._claimed: set[float] = set()
        self._lost: list[str] = []  # the error of each unreadable table that the metadata does not list
        self._read()

    @property
    def column_types(self) -> dict[str, pa.DataType]:
        """The union over all tables, so that a table without a column is refused rather than the column dropped."""
        tables = dict.fromkeys(columns for columns, _ in reversed(self.places.values()))
        return {name: kind for table in tables for name, kind in table.types.items() if not pa.types.is_null(kind)}

    def add_columns(self, names: list[str], frame_shape: tuple[int, ...] | None = None) -> None:
        for index, episode in self.episodes.items():
            columns, rows = self.places[index]
            episode.columns |= {n: columns.column(n, rows, frame_shape) for n in names if n in columns.types}

    def problem(self, text: str, episodes: Iterable[int], camera: str | None = None) -> None:
        self.findings.problem(text, [self.choice.offset + episode for episode in episodes], camera)

    def _read(self) -> None:
        if not self.files and (others := [file for file in self.source.files if file.startswith("data/")]):
            raise UsageError(
                f"{self.source.name} keeps its rows in files such as {others[0]}, but a LeRobot dataset has Parquet "
                "tables there. Convert them, as with pyarrow.json.read_json and pyarrow.parquet.write_table."
            )
        if not self.files:
            raise UsageError(f"{self.source.name} is empty: it has no Parquet tables in data/. Record or fetch them.")
        said_to_hold = defaultdict(set)
        for episode in self.metadata.episodes:
            said_to_hold[self.metadata.file_numbers(episode, "data")].add(episode)
        named = {file: self.metadata.episode_in_name(file, "data_path") for file in self.files}
        expected = {f: said_to_hold[numbers_in_name(f)] if e is None else {e} for f, e in named.items()}
        self.lengths = {episode: 0 for episode in named.values() if episode is not None} | self.lengths

        likely = [f for f in self.files if not expected[f] or any(episode in self.choice for episode in expected[f])]
        self.source.fetch(likely)
        for file in likely:
            self._read_file(file, named[file], expected[file])
        # The table of episodes may be wrong about where an episode is, or where it ends.
        for file in (file for file in self.files if named[file] is None and file not in likely):
            if self._missing() or any(self._rows_seen[e] < self.lengths.get(e, 0) for e in self.episodes):
                self.source.fetch([file])
                self._read_file(file, None, set())
        # Nothing is missing if the metadata numbers episodes as episode_index does, and the file names do not.
        if (missing := self._missing()) and self._claimed != set(self.metadata.episodes):
            self.problem(
                f"{self.source.name} lists {name_episodes(missing)}, but the table with the rows is missing.", missing
            )
        for text in self._lost:
            self.findings.has_lost_episodes = True
            if self.episodes:
                self.findings.warn(f"{text} Any episode in it is left out. This can happen when a recording crashes.")
            else:
                self.problem(text, [])
        self.lengths |= self._rows_seen
        self.episodes = dict(sorted(self.episodes.items()))
        self.add_columns(["frame_index", "timestamp", "task_index"])

    def _missing(self) -> list[int]:
        accounted = self.episodes.keys() | {bad - self.choice.offset for bad in self.findings.bad_episodes}
        return [episode for episode in self.lengths if episode in self.choice and episode not in accounted]

    def _read_file(self, file: str, named: int | None, expected: set[int]) -> None:
        path = self.source.path(file)
        try:
            columns = Columns(ParquetTable(self.source, [file]))
            if not columns.table.n_rows:
                if not expected:
                    return
                raise ValueError("it is empty")
            owners = self._owners(columns, named, sorted(expected))
            clock = columns.clock("frame_index", "index")
        except ValueError as error:
            reason = first_line(error.__cause__ or error)
            if wanted := [episode for episode in expected if episode in self.choice]:
                self.problem(f"{path} ({name_episodes(wanted)}) cannot be read: {reason}.", wanted)
            else:
                self._lost.append(f"{path} cannot be read: {reason}.")
            return
        order = np.lexsort([owners] if clock is None else [clock, owners])
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            index = int(owners[rows[0]])
            self._rows_seen[index] += len(rows)
            if index in self.episodes:
                self.episodes[index].damage = f"it is also in {path}; remove the stale file, or join the two"
            elif index in self.choice:
                is_repeated = clock is not None and 1 < len(np.unique(clock[rows])) < len(rows)
                self.episodes[index] = Episode(path, damage="a frame_index occurs twice" if is_repeated else "")
                self.places[index] = columns, rows

    def _owners(self, columns: Columns, named: int | None, expected: list[int]) -> Timesteps:
        """The episode of each row."""
        column = columns.clock("episode_index")
        n_rows = columns.table.n_rows
        stated = set() if column is None else set(np.unique(column).tolist())
        lengths = [self.lengths[episode] for episode in expected]
        if named is not None and len(stated) <= 1:
            if stated - {named}:
                self._claimed |= stated
                self.findings.note(
                    "episode_index disagrees with the file names. The file names are used, because the videos have the "
                    "same names."
                )
            return np.full(n_rows, named)
        # Ignore a constant episode_index if the metadata's lengths say that these rows are several episodes.
        if column is not None and not (len(stated) == 1 < len(expected) and sum(lengths) == n_rows):
            is_valid = (column >= 0) & (column <= LARGEST_EPISODE_NUMBER) & (np.floor(column) == column)
            if not is_valid.all():
                raise ValueError(f"row {is_valid.argmin()}, column episode_index holds {column[is_valid.argmin()]}")
            return column.astype(np.int64)
        self.findings.note(
            "There is no usable episode_index, so episodes are separated by their timestamps or lengths."
        )
        clock = columns.clock("frame_index", "timestamp")
        if clock is not None:
            restarts: Timesteps = np.concatenate([[0], np.cumsum(np.diff(clock) < 0)])
            if restarts[-1] + 1 == len(expected):
                return np.array(expected)[restarts]
            if not expected:
                return restarts + max(self._rows_seen, default=-1) + 1
        if sum(lengths) != n_rows:
            raise ValueError("it has no episode_index column, and nothing else tells where its episodes end")
        return np.repeat(expected, lengths)
