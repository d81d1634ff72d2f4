"""From an `Archive` to a `Recording`."""

import math
from collections import Counter

import numpy as np

from vqtrain.config.commands import DatasetConfig
from vqtrain.config.features import Vector
from vqtrain.data.findings import Findings
from vqtrain.data.frames.frame_file import FrameFile
from vqtrain.data.readers.arrays.archive import Archive, ColumnFrames, Episode
from vqtrain.data.readers.arrays.naming import Choice, choose
from vqtrain.data.readers.numbers import as_vectors, check_width
from vqtrain.data.readers.parquet import MOST_ROWS
from vqtrain.data.readers.selection import EpisodeChoice, check_rate, is_named_depth
from vqtrain.data.recording import Columns, Recording
from vqtrain.errors import UsageError, first_line


def read_archive(
    archive: Archive, config: DatasetConfig, choice: EpisodeChoice, findings: Findings
) -> Recording | None:
    """The chosen episodes, if any is sound."""
    chosen = {}
    for index, episode in archive.episodes.items():
        if index in choice and episode.damage:
            findings.problem(f"{episode.path}, episode {index}: {episode.damage}.", [choice.offset + index])
        elif index in choice and choice.wants(_sentences(episode, 1)):
            chosen[index] = episode
    if not chosen:
        return None
    kinds = {name: column.kind for episode in reversed(chosen.values()) for name, column in episode.columns.items()}
    keys = choose(dict(sorted(kinds.items())), config, archive.name, findings)
    findings.cameras, vectors = list(keys.cameras), keys.states | keys.actions
    widths = {key: _usual_width(list(chosen.values()), own) for key, own in vectors.items()}
    states, actions = ([Vector.unnamed(key, widths[key]) for key in group] for group in (keys.states, keys.actions))
    fps = _frame_rate(archive, config, findings)
    recording = Recording(archive.name, fps, states, actions, {key: [] for key in keys.cameras}, {}, {})
    for index, episode in chosen.items():
        number = choice.offset + index
        try:
            n_rows = _count_rows(episode, keys)
            columns: Columns = {key: as_vectors(_read(episode, own, widths[key]), own) for key, own in vectors.items()}
            frames = {key: _frames(archive, index, own, number) for key, own in keys.cameras.items()}
        except UsageError:
            raise
        except ValueError as error:
            findings.problem(f"{episode.path}, episode {index}, {first_line(error)}.", [number])
            continue
        recording.episodes[number], recording.sentences[number] = columns, _sentences(episode, n_rows)
        recording.held_out += [number] * episode.is_held_out
        for key, frame_file in frames.items():
            recording.cameras[key].append(frame_file)
    return recording if recording.episodes else None


def _sentences(episode: Episode, n_rows: int) -> list[str]:
    return [episode.sentences] * n_rows if isinstance(episode.sentences, str) else episode.sentences


def _usual_width(episodes: list[Episode], name: str) -> int:
    widths = Counter(math.prod(episode.columns[name].shape[1:]) for episode in episodes if name in episode.columns)
    try:
        check_width(usual := widths.most_common(1)[0][0], name)
    except ValueError as error:
        raise UsageError(f"{episodes[0].path}, {error}. Choose others with the --dataset.*_keys flags.") from error
    return usual


def _count_rows(episode: Episode, keys: Choice) -> int:
    names = list((keys.actions | keys.states | keys.cameras).values())
    for name in names:
        if name not in episode.columns:
            raise ValueError(f"column {name}: it is missing")
        n_rows, n_actions = (episode.columns[one].shape[0] for one in (name, names[0]))
        if n_rows != n_actions:
            raise ValueError(f"column {name}: it has {n_rows} rows, and {names[0]} has {n_actions}")
    if not 0 < n_rows <= MOST_ROWS:
        raise ValueError(f"it has {n_rows:,} rows; the limits are 1 to {MOST_ROWS:,}")
    return n_rows


def _read(episode: Episode, name: str, width: int) -> np.ndarray:
    column = episode.columns[name]
    try:
        if column.kind != "numbers":
            raise ValueError("it holds no vectors here")
        if (found := math.prod(column.shape[1:])) == width:
            values: np.ndarray = column.read(slice(0, column.shape[0]))
            found = values[0].size
        if found != width:
            raise ValueError(f"{found} values a row, not {width}")
    except UsageError:
        raise
    except ValueError as error:
        raise ValueError(f"column {name}: {error}") from error
    return values


def _frames(archive: Archive, episode: int, name: str, number: int) -> FrameFile:
    try:
        return ColumnFrames.open(archive, episode, name, number, is_named_depth(name))
    except UsageError:
        raise
    except ValueError as error:
        raise ValueError(f"column {name}: {error}") from error


def _frame_rate(archive: Archive, config: DatasetConfig, findings: Findings) -> float:
    check_rate(archive.name, archive.fps, config.fps)
    if fps := archive.fps or config.fps:
        return fps
    if not archive.timestamps_fps:
        raise UsageError(
            f"{archive.name} does not say how many rows it has a second. Pass that rate, as in --dataset.fps=30. "
            "ACT and ALOHA record at 50, and PushT at 10."
        )
    findings.note(f"{archive.name} declares no rate. Its timestamps say {archive.timestamps_fps:g} fps.")
    return archive.timestamps_fps
