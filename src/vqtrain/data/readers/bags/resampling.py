"""Puts one bag's topics on an even clock. It goes by each message's arrival, as a running node does."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Topic
from vqtrain.data.readers.bags.roles import NODE_TOPIC, Roles
from vqtrain.data.readers.bags.scanning import Scan, Times
from vqtrain.data.readers.parquet import MOST_ROWS
from vqtrain.runtime.ros import messages
from vqtrain.runtime.ros.topics import longest_silence

_USUAL_RATES = (5, 10, 15, 20, 25, 30, 50)
# The commands of a topic that is slower than this are events, such as "close the gripper".
_SLOWEST_STREAM = 4.0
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
    streams = [topic for topic in (*roles.states.values(), *roles.actions.values()) if topic.rate > _SLOWEST_STREAM]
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
    return source.type in messages.TWISTS or source.field.startswith("veloc")


class _Episode:
    def __init__(self, scan: Scan, roles: Roles, fps: float) -> None:
        self.roles = roles
        self.period = 1 / fps
        self.remarks: list[str] = []
        self.sources = roles.states | roles.cameras | roles.actions
        self.tracks = {key: _tracks(scan, s) for key, s in self.sources.items() if s.topic != NODE_TOPIC}
        self.readings = {name: track for key in reversed(roles.states) for name, track in self.tracks[key].items()}
        self.observed = [(self.sources[k], t) for k in roles.states | roles.cameras for t in self.tracks[k].values()]

    def ticks(self) -> Times:
        first = max(track.times[0] for _, track in self.observed)
        # Before a joint's first target, it holds its own position. An unnamed target has no such substitute.
        for key in self.roles.actions.keys() & self.tracks.keys():
            source = self.sources[key]
            for name, track in self.tracks[key].items():
                if not _is_a_velocity(source) and not self._is_read(source, name):
                    first = max(first, track.times[0])
        last = min(track.times[-1] + 1 / max(source.rate, 1) for source, track in self.observed)
        whole = max(track.times[-1] for _, track in self.observed) - min(track.times[0] for _, track in self.observed)
        if not 2 <= (n_ticks := int((last - first) / self.period)) <= MOST_ROWS:
            raise ValueError(f"its topics overlap for {max(0, last - first):,.1f} s")
        if whole - (last - first) > 1:
            self.remarks.append(
                "a topic begins late or ends early, so over a second at the start or the end is left out"
            )
        return np.asarray(first + self.period * np.arange(n_ticks))

    def _is_read(self, source: Topic, name: str) -> bool:
        return source.type in (messages.JOINT_STATE, messages.TRAJECTORY) and name in self.readings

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
        if source.topic == NODE_TOPIC:
            tracks = [self.readings[name] for name in source.names]
            return np.stack([track.values[track.latest(ticks + self.period)] for track in tracks], axis=1)
        columns = []
        for name, track in self.tracks[key].items():
            # The latest command is half a period old on average. Looking that far ahead pairs it with its observation.
            latest = track.latest(ticks + self.period / 2)
            column = track.values[latest]
            is_silent = (latest >= 0) & (ticks - track.times[latest] > longest_silence(source.rate))
            if _is_a_velocity(source):
                column[(latest < 0) | is_silent] = 0
            elif latest[0] < 0:
                reading = self.readings[name]
                column[latest < 0] = reading.values[reading.latest(ticks)][latest < 0]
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
