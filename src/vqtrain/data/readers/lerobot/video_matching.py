"""One camera's videos: which holds each episode, and which frame each row shows."""

import itertools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.findings import name_episodes
from vqtrain.data.frames import memo, video
from vqtrain.data.frames.frame_file import FrameFile
from vqtrain.data.readers.lerobot.metadata import numbers_in_name
from vqtrain.data.readers.lerobot.rows import EpisodeRows
from vqtrain.data.readers.lerobot.tables import TableReader
from vqtrain.errors import UsageError, first_line

Holders = dict[str, list[int]]
"""Each video with the episodes in it, chosen or not, in the order of their frames."""


class VideoMatcher:
    def __init__(self, tables: TableReader, key: str, files: list[str], fps: float) -> None:
        self.tables, self.key, self.fps = tables, key, fps
        self.source, self.metadata, self.findings = tables.source, tables.metadata, tables.findings
        self.files = sorted(files, key=self._numbers)
        self.named = {file: self.metadata.episode_in_name(file, "video_path") for file in self.files}

    def _numbers(self, file: str) -> tuple[int, ...]:
        return numbers_in_name(file.replace(self.key, ""))

    def _declared(self, episode: int, end: str) -> float | None:
        return self.metadata.about(episode, f"videos/{self.key}/{end}_timestamp")

    def frame_files(self, n_workers: int) -> list[FrameFile]:
        holders, places = self._holders(), defaultdict(list)
        chosen = {file: [e for e in episodes if e in self.tables.episodes] for file, episodes in holders.items()}
        for file, episodes in chosen.items():
            for episode in episodes:
                places[episode].append(file)
        if lacking := [episode for episode in self.tables.episodes if episode not in places]:
            text = f"{self.source.name}: the video of {self.key} is missing for {name_episodes(lacking)}."
            self.tables.problem(text, lacking, self.key)
        for episode in (episode for episode in places if len(places[episode]) > 1):
            text = f"{self.source.name}: episode {episode} has several videos ({', '.join(places[episode])}). Keep one."
            self.tables.problem(text, [episode])

        files = [file for file in chosen if chosen[file]]
        self.source.fetch(files)
        with ThreadPoolExecutor(n_workers) as pool:
            indexes = list(pool.map(self._index, files))
        self._refuse_renumbered(dict(zip(files, indexes, strict=True)))
        frame_files = [
            self._frame_file(f, index, holders[f], chosen[f]) for f, index in zip(files, indexes, strict=True)
        ]
        return [frame_file for frame_file in frame_files if frame_file]

    def _holders(self) -> Holders:
        shared = [file for file, episode in self.named.items() if episode is None]
        if not shared:
            return {file: [episode] for file, episode in self.named.items() if episode is not None}
        episodes = sorted(self.tables.lengths, key=lambda episode: (self._declared(episode, "from") or 0, episode))
        said = {episode: self.metadata.file_numbers(episode, f"videos/{self.key}") for episode in episodes}
        if any(said.values()):
            by_numbers = {self._numbers(file): file for file in shared}
            holders: Holders = defaultdict(list)
            for episode, numbers in said.items():
                if numbers in by_numbers:
                    holders[by_numbers[numbers]].append(episode)
            # The metadata is wrong if it leaves one video empty and puts more in another than that can hold.
            is_wrong = len(holders) < len(shared) and any(itertools.starmap(self._is_overfull, holders.items()))
            return self._holders_by_count(shared) if is_wrong else holders
        if len(shared) == 1:
            return {shared[0]: episodes}
        if all(PurePosixPath(file).stem.isdecimal() for file in shared):
            return {file: [int(PurePosixPath(file).stem)] for file in shared}
        return self._holders_by_count(shared)

    def _is_overfull(self, file: str, episodes: list[int]) -> bool:
        if self.tables.episodes.keys().isdisjoint(episodes):
            return False
        self.source.fetch([file])
        index = self._index(file)
        return bool(self._overlapping(episodes)) or (not isinstance(index, str) and self._overruns(index, episodes))

    def _overruns(self, index: video.Index, episodes: list[int]) -> bool:
        """Whether a whole video ends before the time that is declared for its episodes."""
        end = max(self._declared(episode, edge) or 0 for episode in episodes for edge in ("from", "to"))
        return not index.is_cut and end > index.times[-1] + 2.5 * (index.period or 1 / self.fps)

    def _refuse_renumbered(self, indexes: dict[str, video.Index | str]) -> None:
        """Videos of one episode each that fit each other's rows, as after an episode was deleted by hand."""
        lengths = {episode: len(rows) for episode, rows in self.tables.episodes.items()}
        counts = {
            episode: len(index.times)
            for file, index in indexes.items()
            if (episode := self.named[file]) is not None
            and not isinstance(index, str)
            and len(index.times) != lengths[episode]
        }
        misplaced = [episode for episode, count in counts.items() if count in map(lengths.get, counts)]
        is_one_surplus = len({count - lengths[episode] for episode, count in counts.items()}) == 1
        if misplaced and len(misplaced) >= 0.8 * (len(counts) - 1) and len(counts) > 1 and not is_one_surplus:
            self.tables.problem(
                f"{self.source.name}: the videos of {self.key} for {name_episodes(counts)} have as many frames as "
                "other episodes have rows, so videos and tables seem to be numbered differently. Rename the videos.",
                counts,
                self.key,
            )

    def _holders_by_count(self, files: list[str]) -> Holders:
        self.source.fetch(files)
        remaining, holders = sorted(self.tables.lengths), {}
        for file in files:
            index = self._index(file)
            ends = np.cumsum([self.tables.lengths[episode] for episode in remaining]).tolist()
            if isinstance(index, str) or len(index.times) not in ends:
                break
            count = ends.index(len(index.times)) + 1
            holders[file], remaining = remaining[:count], remaining[count:]
        if remaining or len(holders) < len(files):
            raise UsageError(
                f"{self.source.name}: nothing tells which video of {self.key} holds which episode, and their frames "
                "do not add up to the rows. Restore meta/episodes, or leave the camera out with --dataset.camera_keys."
            )
        self.findings.note(f"The episodes were placed in the videos of {self.key} by counting frames.")
        return holders

    def _overlapping(self, episodes: list[int]) -> set[int]:
        """The episodes whose declared times would give them each other's frames."""
        overlapping: set[int] = set()
        for earlier, later in itertools.pairwise(episodes):
            start, stop, following = (
                self._declared(*at) for at in ((earlier, "from"), (earlier, "to"), (later, "from"))
            )
            if following is not None and (start == following or (stop or 0) > following + 1 / self.fps):
                overlapping |= {earlier, later}
        return overlapping

    def _index(self, file: str) -> video.Index | str:
        """A video's index, or why it cannot be read."""
        path = self.source.path(file)
        try:
            return video.read_index(path)
        except video.READ_ERRORS as error:
            reason = getattr(error, "strerror", None)
            return f"it is cut short, damaged or missing ({reason})" if reason else first_line(error)

    def _frame_file(self, file: str, index: video.Index | str, held: list[int], chosen: list[int]) -> FrameFile | None:
        path = self.source.root / file
        if isinstance(index, str):
            self.tables.problem(f"{path} ({name_episodes(chosen)}) cannot be read: {index}.", chosen, self.key)
            return None
        spans = self._spans(index, held) if self.named[file] is None else {held[0]: range(len(index.times))}
        frames = {}
        for episode in chosen:
            try:
                frames[episode] = self._match(index, spans.get(episode), self.tables.episodes[episode])
            except ValueError as error:
                cut = "it is cut short, and " if index.is_cut else ""
                self.tables.problem(f"{path}, episode {episode}: {cut}{error}.", [episode], self.key)
        return video.VideoFile(path, index.size, memo.digest([path]), frames, index) if frames else None

    def _spans(self, index: video.Index, episodes: list[int]) -> dict[int, range]:
        """The frames that belong to each episode of a shared video."""
        starts = [self._declared(episode, "from") for episode in episodes]
        starts[0] = starts[0] or 0
        declared, overlapping = {}, self._overlapping(episodes)
        for episode, start, following in zip(episodes, starts, [*starts[1:], np.inf], strict=True):
            stop = self._declared(episode, "to") or following
            if start is not None and stop is not None and episode not in overlapping:
                declared[episode] = range(*np.searchsorted(index.times, np.array([start, stop]) - index.period / 2))
        ends = np.cumsum([self.tables.lengths[episode] for episode in episodes]).tolist()
        overruns = self._overruns(index, episodes)
        if ends[-1] != len(index.times):
            n_spare = len(index.times) - max((span.stop for span in declared.values()), default=len(index.times))
            if n_spare and len(episodes) > 1:
                self.findings.warn(
                    f"A video of {self.key} has {n_spare} more frames than the times of its {name_episodes(episodes)} "
                    "account for. They are taken to lie at its end. If they lie earlier, later rows get frames that "
                    "are too old: compare the episodes' first frames on the contact sheet of `vqtrain check`."
                )
            # Times that begin late and end too late have run on from another video.
            return {} if overruns and (starts[0] or 0) > index.period / 2 else declared
        counted = {e: range(end - self.tables.lengths[e], end) for e, end in zip(episodes, ends, strict=True)}
        edges = [0, *(edge for span in declared.values() for edge in (span.start, span.stop)), len(index.times)]
        # Equal totals prove nothing against times that account for every frame, or that give another order.
        if (edges[::2] == edges[1::2] and len(declared) == len(episodes) and not overruns) or episodes != sorted(
            episodes
        ):
            return {episode: span for episode, span in counted.items() if span == declared.get(episode)}
        if counted != declared:
            self.findings.note(f"{self.key} has one frame per row, which is trusted over the episodes' declared times.")
        return counted

    def _match(self, index: video.Index, span: range | None, episode: EpisodeRows) -> NDArray[np.int64]:
        if span is None:
            raise ValueError(
                "the count of its frames and the times in meta/episodes do not agree on where the episode is"
            )
        on_the_beat = np.arange(len(episode)) / self.fps
        times = episode.clocks.get("timestamp", episode.clocks.get("frame_index", np.arange(len(episode))) / self.fps)
        if len(span) == len(episode):
            if not np.abs(times - on_the_beat).max() < 0.5 / self.fps:
                self.findings.note(
                    "Timestamps stray from row / fps. Videos with one frame per row are matched by position."
                )
            return np.arange(span.start, span.stop)
        frame_times = index.times[span.start : span.stop] - index.times[min(span.start, len(index.times) - 1)]
        # Timestamps that begin after the video's end are wall-clock times, so count them from the first.
        if len(span) and times[0] > frame_times[-1] and np.isfinite(times[0]):
            times = times - times[0]
        matched = span.start + video.match_by_time(frame_times, times, index.period)
        self.findings.note("Some videos do not have one frame per row, so their frames are matched by time.")
        # Many unused frames at the end, though the counts nearly agree, mean that the video's rate is wrong.
        if span.stop - 1 - matched[-1] > 5 * abs(len(span) - len(episode)) + self.fps / 2:
            self.findings.warn(
                f"Some videos of {self.key} have nearly one frame per row, yet last longer than their rows. Matched by "
                "time, the frames may lag: look at their frame rate, or cut them to one frame per row."
            )
        return matched
