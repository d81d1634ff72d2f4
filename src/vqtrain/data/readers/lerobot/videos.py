"""One camera's videos: which holds each episode, and which frame belongs to each row. Unclear cases are refused."""

import itertools
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.findings import name_episodes
from vqtrain.data.frames import memo, video
from vqtrain.data.readers.lerobot.metadata import numbers_in_name
from vqtrain.data.readers.lerobot.tables import TableReader
from vqtrain.errors import first_line

Spans = dict[int, range]
"""By episode, its frames in one video."""


class VideoMatcher:
    def __init__(self, tables: TableReader, key: str, files: list[str], fps: float) -> None:
        self.tables = tables
        self.key = key
        self.fps = fps
        self.lengths = tables.lengths
        self.source = tables.source
        self.metadata = tables.metadata
        self.findings = tables.findings
        self.files = dict(
            sorted(((file, numbers_in_name(file.replace(key, ""))) for file in files), key=lambda p: p[1])
        )
        self.indexes: dict[str, video.Index | str] = {}  # or why a file cannot be read

    def frame_files(self, n_workers: int) -> list[video.VideoFile]:
        named = {f: e for f in self.files if (e := self._episode_in_name(f)) is not None}
        holders = {f: [e] for f, e in named.items()} if len(named) == len(self.files) else self._declared_holders()
        wanted = {
            file: chosen for file, held in holders.items() if (chosen := [e for e in held if e in self.tables.episodes])
        }
        self._index(list(wanted), n_workers)
        spans = (
            self._whole_videos(wanted) if len(named) == len(self.files) else self._shared(holders, wanted, n_workers)
        )
        placed = Counter(episode for file_spans in spans.values() for episode in file_spans)
        for file, episodes in wanted.items():
            if isinstance(index := self.indexes[file], str):
                self._problem(f"{file} ({name_episodes(episodes)}) cannot be read: {index}", episodes)
                placed.update(episodes)
        if lacking := [episode for episode in self.tables.episodes if not placed[episode]]:
            reason = "it is missing, or the frames, the rows and meta/episodes do not agree on where they are"
            self._problem(f"the video of {self.key} for {name_episodes(lacking)}: {reason}", lacking)
        for episode in (episode for episode in self.tables.episodes if placed[episode] > 1):
            self._problem(f"episode {episode} has several videos of {self.key}. Keep one", [episode])
        return [
            found
            for file, file_spans in spans.items()
            if file_spans and (found := self._frame_file(file, file_spans)).frames
        ]

    def _problem(self, text: str, episodes: list[int]) -> None:
        self.tables.problem(f"{self.source.name}: {text}.", episodes, self.key)

    def _episode_in_name(self, file: str) -> int | None:
        stem = PurePosixPath(file).stem
        return (
            int(stem) if stem.isdecimal() and len(self.files) > 1 else self.metadata.episode_in_name(file, "video_path")
        )

    def _index(self, files: list[str], n_workers: int) -> None:
        def index(file: str) -> video.Index | str:
            path = self.source.path(file)
            try:
                return video.read_index(path)
            except video.READ_ERRORS as error:
                reason = getattr(error, "strerror", None)
                return f"it is cut short, damaged or missing ({reason})" if reason else first_line(error)

        self.source.fetch(files)
        with ThreadPoolExecutor(n_workers) as pool:
            self.indexes |= zip(files, pool.map(index, files), strict=True)

    def _n_frames(self, file: str) -> int:
        return 0 if isinstance(index := self.indexes[file], str) else len(index.times)

    def _whole_videos(self, wanted: dict[str, list[int]]) -> dict[str, Spans]:
        """Leaves out videos that seem renumbered: they have as many frames as another episode has rows."""
        counts = {file: (episode, n) for file, (episode,) in wanted.items() if (n := self._n_frames(file))}
        off = {file: (n, self.lengths[episode]) for file, (episode, n) in counts.items() if n != self.lengths[episode]}
        n_fitting = (Counter(n for n, _ in off.values()) & Counter(rows for _, rows in off.values())).total()
        surpluses = {n - rows for n, rows in off.values()}
        is_renumbered = len(surpluses) > 1 and min(surpluses) < 0 and n_fitting >= 0.7 * (len(off) - 1)
        return {file: {e: range(n)} for file, (e, n) in counts.items() if not (is_renumbered and file in off)}

    def _declared_holders(self) -> dict[str, list[int]]:
        by_numbers = {numbers: file for file, numbers in self.files.items()}
        holders = defaultdict(list)
        for episode in sorted(self.lengths):
            if file := by_numbers.get(self.metadata.file_numbers(episode, f"videos/{self.key}") or ()):
                holders[file].append(episode)
        return holders

    def _shared(self, holders: dict[str, list[int]], wanted: dict[str, list[int]], n_workers: int) -> dict[str, Spans]:
        """By the declared times where they fit, and else by counting frames."""
        declared = {file: self._declared(file, holders[file]) for file in wanted}
        covering = {f: spans for f, spans in declared.items() if sum(map(len, spans.values())) == self._n_frames(f) > 0}
        is_in_order = [e for file in self.files for e in holders.get(file, [])] == sorted(
            itertools.chain(*holders.values())
        )
        trusted = {
            file: spans
            for file, spans in declared.items()
            if (all(len(span) == self.lengths[e] for e, span in spans.items()) and file in covering)
            or (is_in_order and sorted(spans, key=lambda e: spans[e].start) == sorted(spans))
        }
        if not self.tables.episodes.keys() <= {e for file in covering.keys() & trusted for e in trusted[file]}:
            self._index(list(self.files), n_workers)
            if (counted := self._counted()) and all(counted[file] == spans for file, spans in covering.items()):
                if holders and counted != declared:
                    self.findings.note(f"The episodes were placed in the videos of {self.key} by counting frames.")
                return counted
        for file, spans in trusted.items():
            if len(spans) > 1 and (n_spare := self._n_frames(file) - max(span.stop for span in spans.values())):
                self.findings.warn(
                    f"A video of {self.key} has {n_spare} more frames than the times of its {name_episodes(spans)} "
                    "account for. They are assumed to be at its end. Check the first images on the contact sheet of "
                    "`vqtrain check`."
                )
        return trusted

    def _declared(self, file: str, episodes: list[int]) -> Spans:
        """Empty if a time is missing, or the times overlap, overrun the video, or have gaps and wrong lengths."""
        times = [
            [self.metadata.about(e, f"videos/{self.key}/{end}_timestamp") for end in ("from", "to")] for e in episodes
        ]
        edges = np.array(times, np.float64)
        if isinstance(index := self.indexes[file], str) or np.isnan(edges).any():
            return {}
        period = index.period or 1 / self.fps
        in_order = edges[edges[:, 0].argsort()].ravel()
        overruns = not index.is_cut and in_order[-1] > index.times[-1] + 2.5 * period
        has_gaps = (np.diff(in_order, prepend=0)[::2] > 1.5 * period).any()
        misfits = np.abs(np.diff(edges).ravel() / period - [self.lengths[e] for e in episodes]) > 0.5
        if (
            overruns
            or (np.diff(in_order) < -period).any()
            or (np.diff(edges) <= 0).any()
            or (has_gaps and misfits.any())
        ):
            return {}
        return {
            e: range(*ends) for e, ends in zip(episodes, np.searchsorted(index.times, edges - period / 2), strict=True)
        }

    def _counted(self) -> dict[str, Spans]:
        """The episodes end to end, if their rows fill each video exactly."""
        remaining = sorted(self.lengths)
        spans = {}
        for file in self.files:
            ends = np.cumsum([self.lengths[episode] for episode in remaining]).tolist()
            if self._n_frames(file) not in ends:
                return {}
            held = range(ends.index(self._n_frames(file)) + 1)
            spans[file] = {remaining[n]: range(ends[n] - self.lengths[remaining[n]], ends[n]) for n in held}
            remaining = remaining[len(held) :]
        return {} if remaining else spans

    def _frame_file(self, file: str, spans: Spans) -> video.VideoFile:
        path = self.source.root / file
        index = self.indexes[file]
        frames = {}
        missing = {}
        assert not isinstance(index, str)
        for episode in spans.keys() & self.tables.episodes:
            try:
                frames[episode], missing[episode] = self._match(index, spans[episode], episode)
            except ValueError as error:
                reason = f"it is cut short, and {error}" if index.is_cut else str(error)
                self._problem(f"{file}, episode {episode}: {reason}", [episode])
        return video.VideoFile(
            path, index.size, memo.digest([path]), dict(sorted(frames.items())), index, missing=missing
        )

    def _match(self, index: video.Index, span: range, episode: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        if len(span) == (n_rows := self.lengths[episode]):
            return np.arange(span.start, span.stop), np.arange(0)
        is_gapless = np.diff(index.times[span.start : span.stop]).max(initial=0) < 1.5 / self.fps
        if is_gapless and not index.is_cut and 0 < n_rows - len(span) <= min(video.MOST_LOST * n_rows, self.fps):
            self.findings.warn(
                f"The video of {self.key} lost {n_rows - len(span)} of episode {episode}'s frames, and does not say "
                "which. They are assumed to be evenly spaced, so an image may be off by up to that many timesteps."
            )
            return np.linspace(span[0], span[-1], n_rows).round().astype(np.int64), np.arange(0)
        times = self.tables.episodes[episode].clock("timestamp")
        steps = self.tables.episodes[episode].clock("frame_index")
        if times is None:
            times = (np.arange(n_rows) if steps is None else steps) / self.fps
        frame_times = index.times[span.start : span.stop] - index.times[min(span.start, len(index.times) - 1)]
        # Timestamps that begin after the video's end are wall-clock times, so count them from the first.
        if len(span) and times[0] > frame_times[-1] and np.isfinite(times[0]):
            times = times - times[0]
        nearest, missing = video.match_by_time(frame_times, times, index.period)
        matched = span.start + nearest
        self.findings.note("Some videos do not have one frame per timestep, so their frames are matched by time.")
        # Many unused frames at the end, though the counts nearly agree, mean that the video's rate is wrong.
        if span.stop - 1 - matched[-1] > 5 * abs(len(span) - n_rows) + self.fps / 2:
            self.findings.warn(
                f"Some videos of {self.key} have nearly one frame per timestep, but last longer than their episodes. "
                "Frames are matched by time, so the images may lag. Check the videos' frame rate, or cut them to one "
                "frame per timestep."
            )
        return matched, missing
