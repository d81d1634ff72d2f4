"""Which cameras a dataset really has, and where each episode's frames are."""

import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from vqtrain.data import memo, parquet, video
from vqtrain.data.clips import Clip
from vqtrain.data.findings import as_flag, brief
from vqtrain.data.images import ImageClip, is_image_struct
from vqtrain.data.metadata import numbers_in_name
from vqtrain.data.selection import check_keys
from vqtrain.data.tables import Episode, TableReader
from vqtrain.errors import UsageError, first_line


class CameraFinder:
    def __init__(self, tables: TableReader, fps: float, n_workers: int) -> None:
        self.tables, self.fps, self.n_workers = tables, fps, n_workers
        self.source, self.metadata, self.findings = tables.source, tables.metadata, tables.findings
        self.all_videos = [file for file in self.source.files if file.lower().endswith(video.SUFFIXES)]
        self.column_types = {field.name: field.type for schema in tables.schemas.values() for field in schema}
        self.keys = self._all_keys()

    def _all_keys(self) -> list[str]:
        declared = [
            key
            for key, feature in self.metadata.features.items()
            if str(feature.get("dtype")).lower() in ("video", "image")
            or (len(self.metadata.shape(key)) == 3 and re.search(r"image|cam|rgb|pixel", key))
        ]
        in_tables = [key for key, kind in self.column_types.items() if is_image_struct(kind)]
        folders = {part for file in self.all_videos if file.startswith("videos/") for part in file.split("/")[1:-1]}
        on_disk = sorted(part for part in folders if part.startswith("observation.image"))
        undeclared = [key for key in dict.fromkeys(in_tables + on_disk) if key not in declared]
        if undeclared:
            self.findings.note(f"The metadata does not declare {', '.join(undeclared)}, found among the files.")
        return declared + undeclared

    def _videos(self, key: str) -> list[str]:
        """A camera's videos: in a folder of its name or of its name's last word, or named after it."""
        short = key.rpartition(".")[2]
        patterns = [rf"(^|/){re.escape(key)}/", rf"(/|\d[_.-]){re.escape(key)}([_.-](ep|file)[^/]*|[_.-]\d+)?\.\w+$"]
        if sum(other.rpartition(".")[2] == short for other in self.keys) == 1:
            patterns.append(rf"/{re.escape(short)}/")
        template = self.metadata.template("video_path")
        for pattern in patterns:
            if files := [file for file in self.all_videos if re.search(pattern, file)]:
                described = [file for file in files if template and template.fullmatch(file)]
                if not described:
                    self.findings.note("video_path describes no file, so the videos that are there are used.")
                return described or files
        return []

    def _in_table(self, key: str) -> bool:
        return key in self.column_types and not self._videos(key)

    def choose(self, asked: list[str] | None) -> list[str]:
        if asked is not None:
            check_keys("camera_keys", asked, list(dict.fromkeys(self.keys + list(self.column_types))), self.source.name)
        keys = asked if asked is not None else [key for key in self.keys if not self._is_depth(key)]
        if asked is None and (depth := [key for key in self.keys if key not in keys]):
            self.findings.note(
                f"Depth cameras are left out unless --dataset.camera_keys names them: {', '.join(depth)}."
            )
        present = [key for key in keys if key in self.column_types or self._videos(key)]
        if absent := [key for key in keys if key not in present]:
            what = f"{self.source.name} has no files for {', '.join(absent)}"
            if asked is None and present:
                self.findings.warnings.append(f"{what}. Going on with {', '.join(present)}.")
            else:
                self.findings.problem(
                    f"{what}. Fetch the videos (`git lfs pull`, in a clone), or go on without them: "
                    + as_flag("dataset.camera_keys", present)
                )
        return present

    def _is_depth(self, key: str) -> bool:
        details = [part for part in self.metadata.features.get(key, {}).values() if isinstance(part, dict)]
        return any(part.get("video.is_depth_map") is True or part.get("is_depth_map") is True for part in details)

    def find(self, keys: list[str]) -> dict[str, list[Clip]]:
        """Each camera's clips, whose episodes are numbered as the user numbers them."""
        holders = {key: self._holders(key) for key in keys if not self._in_table(key)}
        lacking = {key: set(self.tables.episodes).difference(*files.values()) for key, files in holders.items()}
        complete = as_flag("dataset.camera_keys", [key for key in keys if not lacking.get(key)])
        for key, episodes in lacking.items():
            if episodes:
                self._problem(
                    f"{self.source.name}: the video of {key} is missing for {brief(episodes)}. "
                    f"To go on without this camera: {complete}",
                    episodes,
                )
        clips: dict[str, list[Clip]] = {}
        for key in keys:
            clips[key] = self._video_clips(key, holders[key]) if key in holders else self._image_clips(key)
            for clip in clips[key]:
                clip.frames = {self.tables.choice.offset + episode: rows for episode, rows in clip.frames.items()}
            declared = self.metadata.shape(key)
            if clips[key] and list(clips[key][0].size) not in (declared[:2], declared[1:]):
                height, width = clips[key][0].size
                self.findings.note(
                    f"{key} is {height}x{width}, which the metadata does not say. The files are trusted."
                )
        return clips

    def _problem(self, text: str, episodes: Iterable[int]) -> None:
        self.findings.problem(text, [self.tables.choice.offset + episode for episode in episodes])

    def _image_clips(self, key: str) -> list[Clip]:
        by_table: dict[str, dict[int, NDArray[np.int64]]] = defaultdict(dict)
        for episode in self.tables.episodes.values():
            if len(episode.places) > 1:
                self._problem(f"{self.source.name}: episode {episode.index}'s images span two tables.", [episode.index])
            by_table[episode.places[0][0]][episode.index] = episode.places[0][1]
        clips: list[Clip] = []
        for table, rows in by_table.items():
            try:
                if key not in self.tables.schemas[table].names:
                    raise ValueError("it is missing")
                clips.append(ImageClip.open(self.source, table, key, self.metadata.shape(key), rows))
            except parquet.READ_ERRORS as error:
                self._problem(f"{self.source.root / table}, {brief(rows)}, column {key}: {first_line(error)}.", rows)
        return clips

    def _holders(self, key: str) -> dict[str, list[int]]:
        """Each video of a camera with the episodes that it holds, chosen or not, in the order of their frames."""
        files = sorted(self._videos(key), key=lambda file: numbers_in_name(file.replace(key, "")))
        named = {self.metadata.episode_in_name(file, "video_path"): file for file in files}
        shared = [file for file in files if self.metadata.episode_in_name(file, "video_path") is None]
        if not shared:
            return {file: [episode] for episode, file in named.items() if episode is not None}
        episodes = sorted(self.tables.lengths, key=lambda episode: (self._start(key, episode) or 0, episode))
        said = {episode: self.metadata.file_numbers(episode, f"videos/{key}") for episode in episodes}
        if any(said.values()):
            by_numbers = {numbers_in_name(file.replace(key, "")): file for file in shared}
            holders = defaultdict(list)
            for episode, numbers in said.items():
                if numbers in by_numbers:
                    holders[by_numbers[numbers]].append(episode)
            return holders
        if len(shared) == 1:
            return {shared[0]: episodes}
        if all(PurePosixPath(file).stem.isdecimal() for file in shared):
            return {file: [int(PurePosixPath(file).stem)] for file in shared}
        return self._holders_by_count(key, shared)

    def _holders_by_count(self, key: str, files: list[str]) -> dict[str, list[int]]:
        """With nothing to say which file holds which episode, the frame counts must tell."""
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
                f"{self.source.name}: nothing says which video of {key} holds which episode, and their frames do "
                "not add up to the rows. Restore meta/episodes, or leave the camera out with --dataset.camera_keys."
            )
        return holders

    def _start(self, key: str, episode: int) -> float | None:
        return self.metadata.about(episode, f"videos/{key}/from_timestamp")

    def _index(self, file: str) -> video.Index | str:
        """A video's index, or why it cannot be read."""
        path = self.source.path(file)
        try:
            index = video.read_index(path)
            memo.digest([path])
        except video.READ_ERRORS as error:
            reason = getattr(error, "strerror", None)
            return f"it is cut short, damaged or missing ({reason})" if reason else first_line(error)
        return index

    def _video_clips(self, key: str, holders: dict[str, list[int]]) -> list[Clip]:
        chosen = {file: [e for e in episodes if e in self.tables.episodes] for file, episodes in holders.items()}
        files = [file for file in chosen if chosen[file]]
        self.source.fetch(files)
        clips: list[Clip] = []
        with ThreadPoolExecutor(self.n_workers) as pool:
            for file, index in zip(files, pool.map(self._index, files), strict=True):
                path = self.source.path(file)
                if isinstance(index, str):
                    self._problem(f"{path} ({brief(chosen[file])}) cannot be read: {index}.", chosen[file])
                    continue
                frames = {}
                spans = self._spans(key, file, index, holders[file])
                for episode in chosen[file]:
                    try:
                        frames[episode] = self._match(index, spans.get(episode), self.tables.episodes[episode])
                    except ValueError as error:
                        cut = "it is cut short, and " if index.is_cut else ""
                        self._problem(f"{path}, episode {episode}: {cut}{error}.", [episode])
                if frames:
                    clips.append(video.VideoClip(path, index.size, memo.digest([path]), frames, index))
        return clips

    def _spans(self, key: str, file: str, index: video.Index, episodes: list[int]) -> dict[int, range]:
        """The frames that belong to each episode of a video."""
        n_frames = len(index.times)
        if self.metadata.episode_in_name(file, "video_path") is not None:
            return {episodes[0]: range(n_frames)}
        ends = np.cumsum([self.tables.lengths[episode] for episode in episodes]).tolist()
        if ends[-1] == n_frames:
            return {e: range(end - self.tables.lengths[e], end) for e, end in zip(episodes, ends, strict=True)}
        starts = [
            self._start(key, episode) if len(episodes) > 1 else self._start(key, episode) or 0 for episode in episodes
        ]
        spans = {}
        for episode, start, following in zip(episodes, starts, [*starts[1:], np.inf], strict=True):
            stop = self.metadata.about(episode, f"videos/{key}/to_timestamp") or following
            # Spans that overlap would show one episode's frames for another's rows.
            if start is not None and stop is not None and following is not None and stop < following + index.period:
                spans[episode] = range(*np.searchsorted(index.times, np.array([start, stop]) - index.period / 2))
        return spans

    def _match(self, index: video.Index, span: range | None, episode: Episode) -> NDArray[np.int64]:
        if span is None:
            raise ValueError(
                "its frames do not add up to the rows, and the metadata does not tell where the episode lies"
            )
        on_the_beat = np.arange(len(episode)) / self.fps
        times = on_the_beat if episode.timestamps is None else episode.timestamps
        if len(span) == len(episode):
            if not np.abs(times - on_the_beat).max() < 0.5 / self.fps:
                self.findings.note(
                    "Timestamps stray from row / fps; videos with one frame per row are matched by position."
                )
            return np.arange(span.start, span.stop)
        frame_times = index.times[span.start : span.stop] - index.times[min(span.start, len(index.times) - 1)]
        # A clock that starts after the video has ended counts from somewhere else.
        if len(span) and times[0] > frame_times[-1] and np.isfinite(times[0]):
            times = times - times[0]
        if len(times) > 1 and times[0] == times[-1]:
            times = np.full(len(times), np.nan)
        matched = span.start + video.match_by_time(frame_times, times, index.period)
        self.findings.note("Some videos do not have one frame per row, so their frames are matched by time.")
        return matched
