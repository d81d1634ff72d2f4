"""Puts one bag's topics on an even clock. It goes by each message's arrival, as a running node does."""

import itertools
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Topic
from vqtrain.data.readers.bags.roles import Roles, is_next_state
from vqtrain.data.readers.bags.scanning import Scan, Times
from vqtrain.data.readers.parquet import MOST_ROWS
from vqtrain.runtime.ros import messages
from vqtrain.runtime.ros.topics import longest_silence

_USUAL_RATES = (5, 10, 15, 20, 25, 30, 50)
# A topic that begins less than this after the others is not late.
_START_SECONDS = 1.0
# Of a time in seconds since 1970.
_ROUNDING = 1e-6


class Track(NamedTuple):
    """One joint, or one camera with the number of each image."""

    times: Times
    values: NDArray[np.float64]

    def latest(self, ticks: Times) -> NDArray[np.int64]:
        return np.asarray(np.searchsorted(self.times, ticks + _ROUNDING, side="right") - 1)


class Resampled(NamedTuple):
    seconds: Times  # of each timestep. Those in a gap are missing
    columns: dict[str, NDArray[np.float64]]  # by key; for a camera, the number of each timestep's image
    remarks: list[str]


def choose_rate(roles: Roles) -> float:
    """That of the slowest camera, or else of the slowest state or stream of commands."""
    streams = [
        topic for topic in (*roles.states.values(), *roles.actions.values()) if topic.rate > messages.SLOWEST_STREAM
    ]
    rate = min(
        _USUAL_RATES[-1], *(topic.rate for topic in [*roles.cameras.values()] or streams or roles.states.values())
    )
    nearest = min(_USUAL_RATES, key=lambda usual: abs(usual - rate))
    return nearest if abs(rate / nearest - 1) < 0.1 else max(1, round(rate))


def _tracks(scan: Scan, source: Topic) -> dict[str, Track]:
    if source.topic not in scan.topics:
        raise ValueError(f"it has no messages on {source.topic}")
    topic = scan.topics[source.topic]
    if source.type in messages.IMAGES:
        order = topic.times.argsort(kind="stable")
        return {"": Track(topic.times[order], order.astype(np.float64))}
    if source.field in topic.faults:
        raise ValueError(f"a message on {source.topic} is unusable: {topic.faults[source.field]}")
    tracks = {}
    for name in source.names:
        if not (parts := [series for series in topic.series.get(source.field, []) if name in series.names]):
            raise ValueError(f"no message on {source.topic} has {name}")
        times = np.concatenate([series.times for series in parts])
        values = np.concatenate([series.values[:, series.names.index(name)] for series in parts])
        order = times.argsort(kind="stable")
        tracks[name] = Track(times[order], values[order])
    return tracks


def _peaks(tracks: list[Track], ticks: Times) -> NDArray[np.float64]:
    readings = np.stack([track.values for track in tracks], axis=1)
    latest = tracks[0].latest(ticks)
    since = itertools.pairwise([latest[0], *latest])
    return np.array([messages.strongest(readings[min(a + 1, b) : b + 1], readings[latest[0]]) for a, b in since])


def _is_a_velocity(source: Topic) -> bool:
    return messages.meaning_of(source.topic, source.type, source.field) == "velocity"


class _Episode:
    def __init__(self, scan: Scan, roles: Roles, fps: float) -> None:
        self.roles = roles
        self.period = 1 / fps
        self.remarks: list[str] = []
        self.sources = roles.states | roles.cameras | roles.actions
        self.tracks = {key: _tracks(scan, s) for key, s in self.sources.items() if not is_next_state(s)}
        self.observed = [(self.sources[k], t) for k in roles.states | roles.cameras for t in self.tracks[k].values()]

    def _reading(self, source: Topic, name: str) -> Track | None:
        """Of a commanded joint. Two arms may use the same names, and then the topics' namespaces decide."""
        if is_next_state(source):
            return self.tracks[self.roles.next_state_of[source.topic]][name]
        states = self.roles.states
        keys = [key for key, state in states.items() if state.field == "position" and name in state.names]
        if not keys or source.type not in (messages.JOINT_STATE, messages.TRAJECTORY):
            return None

        def likeness(key: str) -> tuple[bool, int]:
            first, second = (set(re.split(r"[/_]", topic)) for topic in (source.topic, states[key].topic))
            return ("left" in first) == ("left" in second), len(first & second)

        return self.tracks[max(keys, key=likeness)][name]

    def ticks(self) -> Times:
        starts = [(track.times[0], source.topic) for source, track in self.observed]
        # A stream of targets has no substitute before its first, unless the joint's own position is known.
        for key, source in self.roles.actions.items():
            for name, track in self.tracks.get(key, {}).items():
                is_stream = source.rate > messages.SLOWEST_STREAM
                if is_stream and not _is_a_velocity(source) and self._reading(source, name) is None:
                    starts.append((track.times[0], source.topic))
        ends = [(track.times[-1] + 1 / max(source.rate, 1), source.topic) for source, track in self.observed]
        first, last_to_begin = max(starts)
        last, first_to_end = min(ends)
        if not 2 <= (n_ticks := int((last - first) / self.period)) <= MOST_ROWS:
            raise ValueError(f"{last_to_begin} begins {last - first:,.1f} s before {first_to_end} ends")
        if first - min(starts)[0] > _START_SECONDS:
            self.remarks.append(f"{last_to_begin} begins more than a second late, and the data before that is left out")
        if max(track.times[-1] for _, track in self.observed) - last > _START_SECONDS:
            self.remarks.append(f"{first_to_end} ends more than a second early, and the data after that is left out")
        return np.asarray(first + self.period * np.arange(n_ticks))

    def _before_the_first_event(self, source: Topic, track: Track, start: float) -> float:
        """A command that is sent only when it changes was another one before."""
        if track.times[0] - start < _START_SECONDS:
            return float(track.values[0])
        if not np.ptp(track.values):
            raise ValueError(f"{source.topic} has only one command, so the one before it is unknown")
        self.remarks.append(f"{source.topic} has no command at the start, so the opposite of its first one is assumed")
        return float(track.values[np.abs(track.values - track.values[0]).argmax()])

    def is_fresh(self, ticks: Times) -> NDArray[np.bool_]:
        is_fresh = np.ones(len(ticks), bool)
        for source, track in self.observed:
            is_stale = ticks - track.times[track.latest(ticks)] > longest_silence(source.rate)
            if is_stale.any():
                self.remarks.append(f"{source.topic} has a long gap, which is left out")
            is_fresh &= ~is_stale
        return is_fresh

    def observation(self, key: str, ticks: Times) -> NDArray[np.float64]:
        tracks = list(self.tracks[key].values())
        if self.sources[key].type == messages.WRENCH:
            return _peaks(tracks, ticks)
        return np.stack([track.values[track.latest(ticks)] for track in tracks], axis=1)

    def action(self, key: str, ticks: Times) -> NDArray[np.float64]:
        source = self.sources[key]
        if is_next_state(source):
            tracks = filter(None, (self._reading(source, name) for name in source.names))
            return np.stack([track.values[track.latest(ticks + self.period)] for track in tracks], axis=1)
        columns = []
        for name, track in self.tracks[key].items():
            # The latest command is half a period old on average. Looking that far ahead pairs it with its observation.
            latest = track.latest(ticks + self.period / 2)
            column = track.values[latest]
            is_silent = (latest >= 0) & (ticks - track.times[latest] > longest_silence(source.rate))
            if _is_a_velocity(source):
                column[(latest < 0) | is_silent] = 0
            elif reading := self._reading(source, name):
                column[latest < 0] = reading.values[reading.latest(ticks)][latest < 0]
            elif latest[0] < 0:
                column[latest < 0] = self._before_the_first_event(source, track, ticks[0])
            if is_silent.any():
                meaning = "a stop" if _is_a_velocity(source) else "holding the last command"
                self.remarks.append(f"{source.topic} has a long gap, which is read as {meaning}")
            columns.append(column)
        return np.stack(columns, axis=1)


def resample(scan: Scan, roles: Roles, fps: float) -> Resampled:
    """Raises ValueError if the bag lacks something."""
    episode = _Episode(scan, roles, fps)
    ticks = episode.ticks()
    is_kept = episode.is_fresh(ticks)
    columns = {key: episode.observation(key, ticks)[is_kept] for key in roles.states | roles.cameras}
    columns |= {key: episode.action(key, ticks)[is_kept] for key in roles.actions}
    return Resampled(np.flatnonzero(is_kept) / fps, columns, list(dict.fromkeys(episode.remarks)))
