"""One pass over a bag. It keeps the times of all messages and the numbers that are asked for, but no image."""

import functools
import json
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from vqtrain.data.frames import memo
from vqtrain.data.readers.bags.finding import Bag
from vqtrain.errors import first_line
from vqtrain.runtime.ros import messages

Times = NDArray[np.float64]

# A trajectory of several points is followed at this rate, until the next one replaces it.
_TRAJECTORY_RATE = 100
_LONGEST_TRAJECTORY_SECONDS = 600
_VERSION = 2


class Series(NamedTuple):
    """The messages of one topic that name the same joints."""

    names: list[str]
    times: Times
    values: NDArray[np.float64]


class ScannedTopic(NamedTuple):
    type: str
    times: Times  # of arrival
    age: float | None  # the median seconds from a stamp to its arrival. None without a header
    has_zero_stamps: bool
    frame: str
    lead: float
    series: dict[str, list[Series]]  # by field
    faults: dict[str, str]  # by field, why it cannot be read


class Scan(NamedTuple):
    topics: dict[str, ScannedTopic]
    damage: str  # why the bag could not be read to its end


@functools.cache
def _standard_types() -> Any:
    """Bags from before ROS 2 Iron do not define their messages."""
    return get_typestore(Stores.ROS2_HUMBLE)


def bag_messages(bag: Bag, topics: Collection[str] | None = None) -> Iterator[tuple[str, str, float, Any]]:
    """Each message's topic, type and arrival in seconds, and a function that decodes it. Raises ValueError."""
    try:
        for part in bag.parts:
            with AnyReader([part], default_typestore=_standard_types()) as reader:
                store = reader.typestore
                decode = store.deserialize_cdr if reader.is2 else store.deserialize_ros1
                wanted = [c for c in reader.connections if topics is None or _absolute(c.topic) in topics]
                for connection, time, raw in reader.messages(wanted) if wanted else ():
                    kind = connection.msgtype
                    yield _absolute(connection.topic), kind, time / 1e9, functools.partial(decode, raw, kind)
    except Exception as error:  # A cut file fails anywhere in the library, with any type of error.
        raise ValueError(first_line(error)) from error


def _absolute(topic: str) -> str:
    return f"/{topic.lstrip('/')}"


class _Collector:
    def __init__(self, kind: str, fields: list[str]) -> None:
        self.kind = kind
        self.fields = list(dict.fromkeys([*messages.USUAL_FIELDS.get(kind, []), *fields]))
        self.times = array("d")
        self.ages = array("d")
        self.leads = array("d")
        self.n_zero_stamps = 0
        self.frame = ""
        self.faults: dict[str, str] = {}
        # By field and names: a time and its values, row after row.
        self.rows: dict[tuple[str, tuple[str, ...]], array[float]] = defaultdict(lambda: array("d"))
        self._orders: dict[frozenset[str], tuple[str, ...]] = {}

    def add(self, time: float, decode: Any) -> None:
        self.times.append(time)
        if not (self.fields or self.kind in messages.IMAGES):
            return
        try:
            message = decode()
        except Exception as error:  # The bag may not define the message.
            self.faults = dict.fromkeys(self.fields, f"it cannot be decoded ({error!r})")
            return
        if hasattr(message, "header"):
            self.frame = message.header.frame_id
            self.n_zero_stamps += not messages.stamp_of(message)
            self.ages.append(time - messages.stamp_of(message))
        for field in self.fields:
            try:
                if self.kind == messages.TRAJECTORY:
                    self._add_trajectory(field, time, message)
                else:
                    self._add_row(field, time, messages.numbers_of(message, self.kind, field))
            except ValueError as error:
                self.faults[field] = str(error)

    def _add_row(self, field: str, time: float, numbers: dict[str, float]) -> None:
        if numbers:
            names = self._orders.setdefault(frozenset(numbers), tuple(numbers))
            self.rows[field, names].extend([time, *map(numbers.__getitem__, names)])

    def _add_trajectory(self, field: str, time: float, message: Any) -> None:
        points = messages.trajectory_points(message, field)
        names = self._orders.get(frozenset(message.joint_names), ())
        rows = self.rows.get((field, names), array("d"))
        while rows and rows[-1 - len(names)] >= time:  # The rest of the last trajectory is never executed.
            del rows[-1 - len(names) :]
        if len(points) == 1:
            self.leads.append(points[0][0])
            self._add_row(field, time, points[0][1])
        elif points:
            delays = [delay for delay, _ in points]
            steps = np.append(
                np.arange(0, min(delays[-1], _LONGEST_TRAJECTORY_SECONDS), 1 / _TRAJECTORY_RATE), delays[-1]
            )
            paths = {name: np.interp(steps, delays, [values[name] for _, values in points]) for name in points[0][1]}
            for index, delay in enumerate(steps):
                self._add_row(field, time + delay, {name: path[index] for name, path in paths.items()})


def _scan_to_arrays(bag: Bag, fields: dict[str, list[str]]) -> memo.Facts:
    collectors: dict[str, _Collector] = {}
    damage = ""
    try:
        for topic, kind, time, decode in bag_messages(bag):
            if topic not in collectors:
                collectors[topic] = _Collector(kind, fields.get(topic, []))
            collectors[topic].add(time, decode)
    except ValueError as error:
        damage = str(error)
    arrays = {}
    described = {}
    for topic, found in collectors.items():
        arrays[topic] = np.array(found.times)
        arrays |= {f"{topic} {n}": np.array(rows) for n, rows in enumerate(found.rows.values())}
        described[topic] = {
            "type": found.kind,
            "age": float(np.median(found.ages)) if found.ages else None,
            "has_zero_stamps": bool(found.n_zero_stamps),
            "frame": found.frame,
            "lead": float(np.median(found.leads or [0])),
            "series": list(found.rows),
            "faults": found.faults,
        }
    return arrays | {"about": np.frombuffer(json.dumps([described, damage]).encode(), np.uint8)}


def scan(bag: Bag, fields: dict[str, list[str]]) -> Scan:
    """`fields` are, by topic, those to read besides each known type's usual one."""
    arrays = memo.remembered(
        f"bag {_VERSION} {sorted(fields.items())}", bag.files, lambda: _scan_to_arrays(bag, fields)
    )
    described, damage = json.loads(arrays["about"].tobytes())
    topics = {}
    for topic, about in sorted(described.items()):
        series = defaultdict(list)
        for index, (field, names) in enumerate(about.pop("series")):
            rows = arrays[f"{topic} {index}"].reshape(-1, 1 + len(names))
            rows = rows[rows[:, 0].argsort(kind="stable")]
            series[field].append(Series(names, rows[:, 0], rows[:, 1:]))
        topics[topic] = ScannedTopic(times=arrays[topic], series=dict(series), **about)
    return Scan(topics, damage)
