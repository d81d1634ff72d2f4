"""The frame tables of one dataset: which to open, and which episode each row belongs to."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from vqtrain.config.commands import DatasetConfig
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.readers import parquet
from vqtrain.data.readers.lerobot.metadata import Metadata, numbers_in_name, table_files
from vqtrain.data.readers.lerobot.rows import CLOCKS, Clocks, EpisodeRows, Rows, read_clocks, read_episode
from vqtrain.data.readers.numbers import LARGEST_EPISODE_NUMBER
from vqtrain.data.readers.selection import ChosenKeys, EpisodeChoice, choose_columns
from vqtrain.data.readers.source import Source
from vqtrain.errors import UsageError, first_line


class TableReader:
    """Reads the chosen episodes, and opens no table that is known to hold none of them."""

    def __init__(self, source: Source, metadata: Metadata, choice: EpisodeChoice, findings: Findings) -> None:
        self.source, self.metadata, self.choice, self.findings = source, metadata, choice, findings
        self.files = table_files(source, metadata, findings)
        self.episodes: dict[int, EpisodeRows] = {}
        self.schemas: dict[str, pa.Schema] = {}
        self.columns = ChosenKeys([], [])
        # The length of every episode that is known of, chosen or not; 0 where it is unknown.
        self.lengths = {episode: int(metadata.about(episode, "length") or 0) for episode in metadata.episodes}
        self._rows_seen: Counter[int] = Counter()
        self._claimed: set[float] = set()
        self._lost: list[str] = []  # why each table that no metadata speaks of cannot be read

    @property
    def column_types(self) -> dict[str, pa.DataType]:
        fields = [field for schema in reversed(self.schemas.values()) for field in schema]
        return {field.name: field.type for field in fields if not pa.types.is_null(field.type)}

    def problem(self, text: str, episodes: Iterable[int], camera: str | None = None) -> None:
        self.findings.problem(text, [self.choice.offset + episode for episode in episodes], camera)

    def read(self, config: DatasetConfig) -> None:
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
        self._choose_columns(likely, config)
        for file in likely:
            self._read_file(file, named[file], expected[file])
        # The table of episodes may be wrong about where one lies, or where it ends.
        for file in self.files:
            if named[file] is None and file not in likely and (self._missing() or self._is_any_short()):
                self._choose_columns([file], config)
                self._read_file(file, None, set())
        # Nothing is missing if the metadata numbers episodes as episode_index does, and the file names do not.
        if (missing := self._missing()) and self._claimed != set(self.metadata.episodes):
            self.problem(
                f"{self.source.name} lists {name_episodes(missing)}, but the table with the rows is missing.", missing
            )
        for text in self._lost:
            self.findings.has_lost_episodes = True
            if self.episodes:
                self.findings.warn(f"{text} Any episode in it is left out, as after a recording that crashed.")
            else:
                self.problem(text, [])
        self._check_widths()
        self._compare_with_metadata()
        self.lengths |= self._rows_seen
        self.episodes = {index: self.episodes[index] for index in sorted(self.episodes) if not self._is_bad(index)}

    def _choose_columns(self, files: list[str], config: DatasetConfig) -> None:
        """From all the tables together, so that one that lacks a column is refused and the column is not lost."""
        self.source.fetch(files)
        for file, path in ((file, self.source.path(file)) for file in files):
            with contextlib.suppress(*parquet.READ_ERRORS), parquet.opened(path) as opened:
                self.schemas[file] = opened.schema_arrow
        if self.column_types and not self.columns.all:
            declared = list(self.metadata.features)
            self.columns = choose_columns(self.column_types, declared, config, self.source.name, self.findings)

    def _is_bad(self, episode: int) -> bool:
        return self.choice.offset + episode in self.findings.bad_episodes

    def _missing(self) -> list[int]:
        return [e for e in self.lengths if e in self.choice and e not in self.episodes and not self._is_bad(e)]

    def _is_any_short(self) -> bool:
        return any(len(episode) < self.lengths.get(index, 0) for index, episode in self.episodes.items())

    def _read_file(self, file: str, named: int | None, expected: set[int]) -> None:
        path = self.source.path(file)
        try:
            with parquet.opened(path) as opened:
                if not opened.metadata.num_rows:
                    if not expected:
                        return
                    raise ValueError("it is empty")
                numeric = [field.name for field in opened.schema_arrow if parquet.nesting(field.type) is not None]
                if lacking := [key for key in self.columns.all if key not in numeric]:
                    raise ValueError(f"it has no numeric column {lacking[0]}")
                table = parquet.read_columns(opened, self.columns.all + [name for name in CLOCKS if name in numeric])
            clocks = read_clocks(table, self.findings)
            owners = self._owners(clocks, len(table), named, sorted(expected))
        except parquet.READ_ERRORS as error:
            wanted = [episode for episode in expected if episode in self.choice]
            if wanted:
                self.problem(f"{path} ({name_episodes(wanted)}) cannot be read: {first_line(error)}.", wanted)
            else:
                self._lost.append(f"{path} cannot be read: {first_line(error)}.")
            return
        order = np.argsort(owners, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            index = int(owners[rows[0]])
            self._rows_seen[index] += len(rows)
            if index not in self.choice:
                continue
            try:
                part = read_episode(file, rows, table, clocks, self.columns.all, self.findings)
                if self.episodes.setdefault(index, part) is not part:
                    self.episodes[index].extend(part)
            except ValueError as error:
                self.problem(f"{path}, episode {index}, {error}.", [index])

    def _owners(self, clocks: Clocks, n_rows: int, named: int | None, expected: list[int]) -> Rows:
        """The episode of each row."""
        column = clocks.get("episode_index")
        stated = set() if column is None else set(np.unique(column).tolist())
        lengths = [self.lengths[episode] for episode in expected]
        if named is not None and len(stated) <= 1:
            if stated - {named}:
                self._claimed |= stated
                self.findings.note(
                    "episode_index disagrees with the files' names, which are trusted: videos share them."
                )
            return np.full(n_rows, named)
        # Ignore a constant episode_index if the metadata's lengths say that these rows are several episodes.
        if column is not None and not (len(stated) == 1 < len(expected) and sum(lengths) == n_rows):
            is_sound = (column >= 0) & (column <= LARGEST_EPISODE_NUMBER) & (np.floor(column) == column)
            if not is_sound.all():
                raise ValueError(f"row {is_sound.argmin()}, column episode_index holds {column[is_sound.argmin()]}")
            return column.astype(np.int64)
        self.findings.note("There is no usable episode_index, so episodes are told apart by their clocks or lengths.")
        clock = clocks.get("frame_index", clocks.get("timestamp"))
        if clock is not None:
            restarts: Rows = np.concatenate([[0], np.cumsum(np.diff(clock) < 0)])
            if restarts[-1] + 1 == len(expected):
                return np.array(expected)[restarts]
            if not expected:
                return restarts + max(self._rows_seen, default=-1) + 1
        if sum(lengths) != n_rows:
            raise ValueError("it has no episode_index column, and nothing else tells where its episodes end")
        return np.repeat(expected, lengths)

    def _check_widths(self) -> None:
        for key in self.columns.all if self.episodes else []:
            widths = {index: episode.vectors[key].shape[1] for index, episode in self.episodes.items()}
            usual = Counter(widths.values()).most_common(1)[0][0]
            for index in (index for index, width in widths.items() if width != usual):
                place = f"{self.source.root / self.episodes[index].places[0][0]}, episode {index}, column {key}"
                self.problem(f"{place}: {widths[index]} values a row, not {usual}.", [index])
            if np.prod([size or 0 for size in self.metadata.shape(key)] or [0]) != usual:
                self.findings.note(
                    f"{key} has {usual} values a row, which the metadata does not say. The data is trusted."
                )

    def _compare_with_metadata(self) -> None:
        if self.metadata.episodes and (off := [e for e, n in self._rows_seen.items() if self.lengths.get(e) != n]):
            self.findings.note(
                f"The table of episodes is wrong or silent about {name_episodes(off)}. The data is trusted."
            )
        if len(self.schemas) == len(self.files) and not self.findings.problems:
            totals = {"total_episodes": len(self._rows_seen), "total_frames": self._rows_seen.total()}
            for name, total in totals.items():
                if (declared := self.metadata.info.get(name, total)) != total:
                    self.findings.note(f"{name} is {declared}, but the data has {total}, which is trusted.")
