"""One camera's videos: which holds each episode, and which frame each row shows."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.findings import name_episodes
from vqtrain.data.frames import memo, video
from vqtrain.data.readers.lerobot.metadata import numbers_in_name
from vqtrain.data.readers.lerobot.rows import EpisodeRows
from vqtrain.data.readers.lerobot.tables import TableReader
from vqtrain.data.readers.lerobot.video_spans import Claim, SharedVideo, overlapping, renumbered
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

    def _claims(self, episodes: Iterable[int]) -> list[Claim]:
        def declared(episode: int, end: str) -> float | None:
            return self.metadata.about(episode, f"videos/{self.key}/{end}_timestamp")

        claims = [Claim(e, declared(e, "from"), declared(e, "to"), self.tables.lengths[e]) for e in episodes]
        return sorted(claims, key=lambda claim: (claim.start or 0, claim.episode))

    def frame_files(self, n_workers: int) -> list[video.VideoFile]:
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
        readable = {}
        for file, index in zip(files, indexes, strict=True):
            if isinstance(index, str):
                text = f"{self.source.root / file} ({name_episodes(chosen[file])}) cannot be read: {index}."
                self.tables.problem(text, chosen[file], self.key)
            else:
                readable[file] = index
        misplaced = self._misplaced(holders, readable)
        frame_files = [
            self._frame_file(
                file, index, self._spans(file, index, holders), [e for e in chosen[file] if e not in misplaced]
            )
            for file, index in readable.items()
        ]
        return [frame_file for frame_file in frame_files if frame_file]

    def _holders(self) -> Holders:
        shared = [file for file, episode in self.named.items() if episode is None]
        if not shared:
            return {file: [episode] for file, episode in self.named.items() if episode is not None}
        episodes = sorted(self.tables.lengths)
        said = {episode: self.metadata.file_numbers(episode, f"videos/{self.key}") for episode in episodes}
        if any(said.values()):
            by_numbers = {self._numbers(file): file for file in shared}
            holders: Holders = defaultdict(list)
            for episode, numbers in said.items():
                if numbers in by_numbers:
                    holders[by_numbers[numbers]].append(episode)
            if len(holders) < len(shared):
                # The metadata is wrong if it leaves one video empty and puts more in another than that can hold.
                if any(itertools.starmap(self._is_overfull, holders.items())):
                    return self._holders_by_count(shared)
                if not all(said.values()):
                    with contextlib.suppress(UsageError):
                        return self._agreeing(self._holders_by_count(shared), holders)
            return holders
        if len(shared) == 1:
            return {shared[0]: episodes}
        if all(PurePosixPath(file).stem.isdecimal() for file in shared):
            return {file: [int(PurePosixPath(file).stem)] for file in shared}
        return self._holders_by_count(shared)

    @staticmethod
    def _agreeing(counted: Holders, said: Holders) -> Holders:
        """Counting fills in for lost metadata, but does not overrule what is left of it."""
        return counted if all(set(episodes) <= set(counted[file]) for file, episodes in said.items()) else said

    def _is_overfull(self, file: str, episodes: list[int]) -> bool:
        if self.tables.episodes.keys().isdisjoint(episodes):
            return False
        self.source.fetch([file])
        index, claims = self._index(file), self._claims(episodes)
        overruns = not isinstance(index, str) and SharedVideo(index, claims, self.fps).overruns
        return overruns or bool(overlapping(claims, self.fps))

    def _misplaced(self, holders: Holders, indexes: dict[str, video.Index]) -> list[int]:
        """Episodes whose frames fit each other's rows. Excluded ones count too, or excluding would hide it."""
        frames, rows = dict[int, int](), self.tables.lengths
        period = next((index.period for index in indexes.values() if index.period), 1 / self.fps)
        for file, episodes in holders.items():
            if self.named[file] is None:
                frames |= {
                    c.episode: round((c.stop - c.start) / period)
                    for c in self._claims(episodes)
                    if c.stop and c.start is not None
                }
            elif file in indexes:
                frames[episodes[0]] = len(indexes[file].times)
        misplaced = [episode for episode in renumbered(frames, rows) if episode in self.tables.episodes]
        if misplaced:
            self.tables.problem(
                f"{self.source.name}: the videos of {self.key} for {name_episodes(misplaced)} have as many frames as "
                "other episodes have rows, so videos and tables seem to be numbered differently. Rename the videos, or "
                "restore meta/episodes.",
                misplaced,
                self.key,
            )
        return misplaced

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

    def _index(self, file: str) -> video.Index | str:
        """A video's index, or why it cannot be read."""
        path = self.source.path(file)
        try:
            return video.read_index(path)
        except video.READ_ERRORS as error:
            reason = getattr(error, "strerror", None)
            return f"it is cut short, damaged or missing ({reason})" if reason else first_line(error)

    def _frame_file(
        self, file: str, index: video.Index, spans: dict[int, range], chosen: list[int]
    ) -> video.VideoFile | None:
        path = self.source.root / file
        frames = {}
        for episode in chosen:
            try:
                frames[episode] = self._match(index, spans.get(episode), self.tables.episodes[episode])
            except ValueError as error:
                cut = "it is cut short, and " if index.is_cut else ""
                self.tables.problem(f"{path}, episode {episode}: {cut}{error}.", [episode], self.key)
        return video.VideoFile(path, index.size, memo.digest([path]), frames, index) if frames else None

    def _spans(self, file: str, index: video.Index, holders: Holders) -> dict[int, range]:
        """The frames that belong to each episode of a video."""
        episodes = holders[file]
        if self.named[file] is not None:
            return {episodes[0]: range(len(index.times))}
        shared = SharedVideo(index, self._claims(episodes), self.fps)
        spans = shared.spans()
        if shared.adds_up:
            if spans != shared.declared and len(spans) == len(episodes):
                self.findings.note(
                    f"{self.key} has one frame per row, which is trusted over the episodes' declared times."
                )
            return spans
        if any(self._belongs_here(shared, other, held) for other, held in holders.items() if other != file):
            return {}
        if shared.n_spare and len(episodes) > 1 and spans:
            self.findings.warn(
                f"A video of {self.key} has {shared.n_spare} more frames than the times of its "
                f"{name_episodes(episodes)} account for. They are taken to lie at its end. If they lie earlier, "
                "later rows get frames that are too old: see the first frames on the contact sheet of `vqtrain check`."
            )
        return spans

    def _belongs_here(self, shared: SharedVideo, other: str, episodes: list[int]) -> bool:
        """Whether episodes that are said to be in another video fit this one and not that, or fill what it lacks."""
        claims = self._claims(episodes)
        fits_here = shared.fits(claims) and not shared.fits(shared.claims)
        has_odd_times = not shared.is_tiled or any(claim.start is None or not claim.stop for claim in shared.claims)
        if not (fits_here or has_odd_times):
            return False
        self.source.fetch([other])
        if isinstance(index := self._index(other), str):
            return fits_here
        there = SharedVideo(index, claims, self.fps)
        return (fits_here and not there.fits(claims)) or (has_odd_times and there.n_surplus == -shared.n_surplus)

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
