"""From an `Archive` to a `Recording`."""

import contextlib
import math
import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from vqtrain.config.commands import DatasetConfig
from vqtrain.config.features import Vector
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.readers.arrays.archive import Archive, Column, ColumnFrames, Episode, Kind
from vqtrain.data.readers.arrays.naming import choose
from vqtrain.data.readers.marks import INTERVENTION, SUCCESS, mark_unwritten, read_roles
from vqtrain.data.readers.numbers import as_vectors, check_width
from vqtrain.data.readers.parquet import MOST_ROWS, MOST_VALUES
from vqtrain.data.readers.selection import Choice, EpisodeChoice, is_named_depth
from vqtrain.data.readers.timing import STEPS, frame_rate, mark_lost_timesteps
from vqtrain.data.recording import Marks, Recording
from vqtrain.errors import UsageError, first_line


def read_archive(
    archive: Archive, config: DatasetConfig, choice: EpisodeChoice, findings: Findings
) -> Recording | None:
    """The chosen episodes, if any is usable."""
    if not (chosen := chosen_episodes(archive, choice, findings)):
        return None
    kinds = {name: column.kind for episode in reversed(chosen.values()) for name, column in episode.columns.items()}
    features = {name: kind for name, kind in sorted(kinds.items()) if name not in (*STEPS, *SUCCESS, *INTERVENTION)}
    grids = {name for episode in chosen.values() for name, column in episode.columns.items() if column.holds_numbers}
    keys = choose(features, grids, _unfit(features, list(chosen.values()), findings), config, archive.name, findings)
    return read_episodes(archive, chosen, keys, config, choice, findings)


def _unfit(kinds: dict[str, Kind], episodes: list[Episode], findings: Findings) -> set[str]:
    """The columns that most episodes lack or have malformed, and a base that never moves."""

    def is_usable(name: str, episode: Episode) -> bool:
        column = episode.columns.get(name)
        actions = episode.columns.get("actions") or episode.columns.get("action")
        return column is not None and column.kind == kinds[name] and column.shape[0] == (actions or column).shape[0]

    unfit = {name for name in kinds if 2 * sum(is_usable(name, episode) for episode in episodes) < len(episodes)}
    if observed := sorted(name for name in unfit if re.match("obs|.*(image|cam|rgb)", name)):
        findings.warn(
            "These columns are missing or malformed in most episodes, so they are not used unless you name them: "
            f"{', '.join(observed)}."
        )
    bases = (base for episode in episodes if (base := episode.columns.get("base_action")))
    with contextlib.suppress(ValueError):
        return unfit if any(base.read(slice(0, base.shape[0])).any() for base in bases) else unfit | {"base_action"}
    return unfit


def chosen_episodes(archive: Archive, choice: EpisodeChoice, findings: Findings) -> dict[int, Episode]:
    """Keyed by the episode numbers that the user's flags use."""
    chosen = {}
    for index, episode in archive.episodes.items():
        if index in choice and episode.damage:
            findings.problem(f"{episode.path}, episode {index}: {episode.damage}.", [choice.offset + index])
        elif index in choice and choice.wants(_sentences(episode, 1)):
            chosen[choice.offset + index] = episode
    return chosen


def read_episodes(
    archive: Archive,
    chosen: dict[int, Episode],
    keys: Choice,
    config: DatasetConfig,
    choice: EpisodeChoice,
    findings: Findings,
) -> Recording | None:
    findings.cameras = list(keys.cameras)
    vectors = keys.states | keys.actions
    widths = {key: _usual_width(list(chosen.values()), name) for key, name in vectors.items()}
    states = [Vector.unnamed(key, widths[key]) for key in keys.states]
    actions = [Vector.unnamed(key, widths[key]) for key in keys.actions]
    fps = frame_rate(archive, list(chosen.values()), config.fps, findings)
    recording = Recording(archive.name, fps, states, actions, {}, {}, {})
    recording.keys_with_forces = [*keys.states, *keys.unused_forces] if keys.unused_forces else []
    for number, episode in chosen.items():
        try:
            n_rows = _count_rows(episode, keys)
            recording.episodes[number] = {
                k: as_vectors(_read(episode, name, widths[k]), name) for k, name in vectors.items()
            }
        except ValueError as error:
            findings.problem(f"{episode.path}, episode {number - choice.offset}, {first_line(error)}.", [number])
            continue
        recording.sentences[number] = _sentences(episode, n_rows)
        if episode.is_held_out:
            recording.held_out.append(number)
    usable = {number: chosen[number] for number in recording.episodes}
    lengths = {number: len(recording.episodes[number][actions[0].key]) for number in usable}
    for number, roles in read_roles(archive.name, usable, lengths, findings).items():
        recording.marks[number] = Marks(roles, np.zeros(len(roles), bool))
    mark_unwritten(recording, findings)
    mark_lost_timesteps(usable, recording.marks, findings)
    recording.cameras = {
        key: [*frame_files(usable, key, name, is_named_depth(name), findings)] for key, name in keys.cameras.items()
    }
    return recording if usable else None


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
        n_rows = episode.columns[name].shape[0]
        n_actions = episode.columns[names[0]].shape[0]
        if n_rows != n_actions:
            raise ValueError(f"column {name}: it has {n_rows} rows, and {names[0]} has {n_actions}")
    if not 0 < n_rows <= MOST_ROWS:
        raise ValueError(f"it has {n_rows:,} rows; the limits are 1 to {MOST_ROWS:,}")
    return n_rows


def _read(episode: Episode, name: str, width: int) -> np.ndarray:
    column = episode.columns[name]
    try:
        if not column.holds_numbers:
            raise ValueError("it holds no vectors here")
        if math.prod(column.shape) > MOST_VALUES:
            raise ValueError(f"it has more than the limit of {MOST_VALUES:,} values")
        if (found := math.prod(column.shape[1:])) == width:
            values = column.whole()
            found = values[0].size
        if found != width:
            raise ValueError(f"{found} values per row, not {width}")
    except ValueError as error:
        raise ValueError(f"column {name}: {error}") from error
    return values


def frame_files(
    episodes: dict[int, Episode], key: str, name: str, is_depth: bool, findings: Findings
) -> list[ColumnFrames]:
    """One for each column that holds the camera `key`, which the dataset calls `name`."""
    holders = defaultdict[Column, dict[int, Any]](dict)
    files = []
    for number, episode in episodes.items():
        if column := episode.columns.get(name):
            whole, rows = column.part_of or (column, np.arange(column.shape[0]))
            holders[whole][number] = rows
        else:
            findings.problem(f"{episode.path}, episode {number}, column {name}: it is missing.", [number], key)
    for column, frames in holders.items():
        try:
            files.append(ColumnFrames.open(path := episodes[min(frames)].path, column, frames, is_depth))
        except UsageError:
            raise
        except ValueError as error:
            findings.problem(f"{path}, {name_episodes(frames)}, column {name}: {first_line(error)}.", frames, key)
    return files
