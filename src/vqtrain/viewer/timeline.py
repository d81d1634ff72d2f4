"""Puts episodes on one Rerun timeline. A step has a recording's columns, of which only the joints are required."""

from typing import Any, NamedTuple

import numpy as np
import rerun as rr
import rerun.blueprint as views
from numpy.typing import NDArray

from vqtrain.config.features import Vector
from vqtrain.recorder import layout as columns
from vqtrain.recorder.feed import jpeg
from vqtrain.recorder.layout import Row

Images = dict[str, NDArray[Any]]

_TIMELINE = "time"
_SECONDS_BETWEEN_EPISODES = 1
_COLOURS = {"commanded": (70, 130, 230), "measured": (150, 150, 150), "plan": (240, 130, 30)}
_STATUS = {
    "progress": columns.PROGRESS,
    "novelty": columns.NOVELTY,
    "finished": columns.IS_FINISHED,
    "lost": columns.IS_LOST,
}


class Subject(NamedTuple):
    """What the episodes have in common."""

    fps: float
    states: list[Vector]
    actions: list[Vector]
    cameras: list[str]
    measured_by: dict[str, str]  # by an action's name, the name of the state that it moves


def _path(*parts: str) -> str:
    """Names come from the user's data, and may hold any character."""
    return str(rr.new_entity_path(list(parts)))


def _values(row: Row, vectors: list[Vector]) -> dict[str, float]:
    return {name: float(value) for v in vectors for name, value in zip(v.names, np.ravel(row[v.key]), strict=True)}


class Timeline:
    def __init__(self, stream: rr.RecordingStream, subject: Subject) -> None:
        self._stream = stream
        self._subject = subject
        self._joints = [name for vector in subject.actions for name in vector.names]
        self._start = 0.0
        self._end = -float(_SECONDS_BETWEEN_EPISODES)
        self._n_steps = 0
        self._last_time = 0.0
        # Plans overlap in time, and one line cannot. So each takes the first line that has ended.
        self._line_ends: list[float] = []
        self._reason = ""
        stream.send_blueprint(self._blueprint())
        for kind in ("commanded", "measured"):
            self._add_line(kind, kind)

    def _add_line(self, line: str, kind: str) -> None:
        style = rr.SeriesLines(colors=_COLOURS[kind], names=kind)
        for joint in self._joints:
            self._stream.log(_path("joints", joint, line), style, static=True)

    def _free_line(self, start: float, end: float) -> str:
        index = next((n for n, ended in enumerate(self._line_ends) if ended < start), len(self._line_ends))
        if index == len(self._line_ends):
            self._line_ends.append(end)
            self._add_line(f"plan_{index}", "plan")
        self._line_ends[index] = end
        return f"plan_{index}"

    def _blueprint(self) -> views.Blueprint:
        cameras = [views.Spatial2DView(origin=_path("cameras", key), name=key) for key in self._subject.cameras]
        joints = [views.TimeSeriesView(origin=_path("joints", joint), name=joint) for joint in self._joints]
        others = [views.TimeSeriesView(origin=name, name=name) for name in ("guards", "loop", "codes", "state")]
        status = [views.TimeSeriesView(origin="status", name="status"), views.TextLogView(origin="events")]
        rows: list[views.Container] = [views.Horizontal(*cameras)] if cameras else []
        rows += [views.Grid(*joints), views.Horizontal(views.Tabs(*others), *status)]
        return views.Blueprint(views.Vertical(*rows), collapse_panels=True)

    def _at(self, seconds: float) -> None:
        self._stream.set_time(_TIMELINE, duration=seconds)
        self._end = max(self._end, seconds)

    def _number(self, value: Any, *path: str) -> None:
        self._stream.log(_path(*path), rr.Scalars(float(value)))

    def begin_episode(self, title: str) -> None:
        self._start = self._end + _SECONDS_BETWEEN_EPISODES
        self._n_steps = 0
        self._reason = ""
        self._at(self._start)
        self._stream.log("events", rr.TextLog(title))

    def add(self, row: Row, images: Images) -> None:
        subject = self._subject
        # Steps are evenly spaced, as plans are. The true times show as the loop's period.
        now = self._start + self._n_steps / subject.fps
        self._at(now)
        if self._n_steps and columns.TIME in row:
            self._number(1000 * (row[columns.TIME] - self._last_time), "loop", "milliseconds for each step")
        self._last_time = row.get(columns.TIME, 0)
        self._n_steps += 1
        for key, image in images.items():
            picture = rr.DepthImage(image[..., 0]) if image.shape[-1] == 1 else _encoded(image)
            self._stream.log(_path("cameras", key), picture)
        state = _values(row, subject.states)
        for joint, command in _values(row, subject.actions).items():
            self._number(command, "joints", joint, "commanded")
            if joint in subject.measured_by:
                self._number(state[subject.measured_by[joint]], "joints", joint, "measured")
        for name in state.keys() - subject.measured_by.values():
            self._number(state[name], "state", name)
        self._add_guards_and_status(row)
        if row.get(columns.IS_NEW_PLAN):
            self._add_keypoints(row, images)
            self._add_plan(row, now)

    def _add_guards_and_status(self, row: Row) -> None:
        for guard in columns.GUARDS:
            if (changes := row.get(columns.guard_column(guard))) is not None:
                self._number(np.abs(changes).max(), "guards", guard)
        for name, key in _STATUS.items():
            if key in row:
                self._number(row[key], "status", name)
        reason = row.get(columns.REASON, "")
        if reason and not self._reason:
            self._stream.log("events", rr.TextLog(reason, level="WARN"))
        self._reason = reason

    def _add_keypoints(self, row: Row, images: Images) -> None:
        if columns.KEYPOINTS not in row:
            return
        by_camera = np.reshape(row[columns.KEYPOINTS], (len(self._subject.cameras), -1, 2))
        for key, points in zip(self._subject.cameras, by_camera, strict=True):
            if key in images:
                height, width = images[key].shape[:2]
                dots = rr.Points2D(points * [width, height], colors=_COLOURS["plan"], radii=rr.Radius.ui_points(2.5))
                self._stream.log(_path("cameras", key, "keypoints"), dots)

    def _add_plan(self, row: Row, now: float) -> None:
        codes = np.ravel(row[columns.CODES])
        probabilities = np.reshape(row[columns.PROBABILITIES], (len(codes), -1))
        for layer, code in enumerate(codes):
            self._number(probabilities[layer, code], "codes", f"probability of the chosen code, codebook {layer + 1}")
        chunk = np.reshape(row[columns.CHUNK], (-1, len(self._joints)))[row.get(columns.CHUNK_STEP, 0) :]
        chunk = np.vstack([chunk, np.full_like(chunk[:1], np.nan)])  # NaN ends the line.
        times = now + np.arange(len(chunk)) / self._subject.fps
        line = self._free_line(now, times[-1])
        self._end = max(self._end, times[-1])
        for joint, values in zip(self._joints, chunk.T, strict=True):
            indexes = [rr.TimeColumn(_TIMELINE, duration=times)]
            self._stream.send_columns(_path("joints", joint, line), indexes, rr.Scalars.columns(scalars=values))


def _encoded(image: NDArray[np.uint8]) -> rr.EncodedImage:
    return rr.EncodedImage(contents=jpeg(image), media_type="image/jpeg")
