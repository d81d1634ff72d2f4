"""One robot's episode while it is recorded."""

import contextlib
import io
import tempfile
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from vqtrain.config.features import Camera
from vqtrain.recorder.feed import feed_line
from vqtrain.recorder.folder import Finished, RecordingFolder, Statistics
from vqtrain.recorder.layout import IS_OBSERVED, TIME, Column, Layout, Row
from vqtrain.video_writer import VideoStream

Images = dict[str, NDArray[np.uint8]]

# The fastest preset, because the robot needs the CPU. Frequent key frames keep seeking fast.
_VIDEO_OPTIONS = {"crf": "20", "preset": "ultrafast", "g": "10"}
_ROWS_PER_SAMPLED_IMAGE = 30
_SAMPLED_PIXELS = np.s_[::16, ::16]


def _statistics(values: NDArray[Any], count: int) -> Statistics:
    values = values.astype(np.float64)
    found = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
    return found | {"count": [count]}


def _arrow(values: NDArray[Any], column: Column) -> pa.Array:
    flat = pa.array(values.ravel())
    return flat if column.width == 1 else pa.FixedSizeListArray.from_arrays(flat, column.width)


def _depth_file(levels: NDArray[np.uint8], camera: Camera) -> dict[str, Any]:
    """The depths that the policy saw, in the dataset's units."""
    assert camera.depth_range
    levels = np.asarray(Image.fromarray(levels[..., 0]).resize(camera.recorded[::-1], Image.Resampling.NEAREST))
    depths = np.interp(levels, (1, 255), camera.depth_range) * (levels > 0)
    content = io.BytesIO()
    Image.fromarray(depths.astype(np.float32)).save(content, "TIFF", compression="tiff_adobe_deflate")
    return {"bytes": content.getvalue(), "path": ""}


class EpisodeWriter:
    def __init__(self, folder: RecordingFolder, layout: Layout, policy: str, started: int) -> None:
        self._folder = folder
        self._layout = layout
        self._policy = policy
        self._started = started
        self._rows: list[Row] = []
        self._sentences: list[str] = []
        cameras = layout.features.cameras
        self._depths: dict[str, list[dict[str, Any]]] = {camera.key: [] for camera in cameras if camera.depth_range}
        self._pixels: dict[str, list[NDArray[np.uint8]]] = {camera.key: [] for camera in cameras}
        with contextlib.ExitStack() as opened:
            opened.callback(folder.feed_path(started, policy).unlink, missing_ok=True)
            self._feed = opened.enter_context(folder.feed_path(started, policy).open("wb", buffering=0))
            # A file without a name disappears if the process is killed.
            self._files = {
                camera.key: opened.enter_context(tempfile.TemporaryFile(dir=folder.running))
                for camera in cameras
                if not camera.depth_range
            }
            self._opened = opened.pop_all()
        self._videos = {
            camera.key: VideoStream(self._files[camera.key], layout.fps, _VIDEO_OPTIONS, camera.recorded)
            for camera in cameras
            if camera.key in self._files
        }

    def add(self, row: Row, sentence: str, images: Images) -> None:
        row = row | {TIME: row[TIME] - self._started / 1e9}
        for camera in self._layout.features.cameras:
            image = images[camera.key]
            if camera.depth_range:
                self._depths[camera.key].append(_depth_file(image, camera))
            else:
                self._videos[camera.key].add(image)
            if len(self._rows) % _ROWS_PER_SAMPLED_IMAGE == 0:
                self._pixels[camera.key].append(image[_SAMPLED_PIXELS].reshape(-1, 3).copy())
        self._rows.append(row)
        self._sentences.append(sentence)
        self._feed.write(feed_line(row, images))

    def save(self) -> None:
        try:
            while self._videos:
                self._videos.popitem()[1].close()
            self._folder.add(self._finished())
        finally:
            self.discard()

    def discard(self) -> None:
        for video in self._videos.values():
            with contextlib.suppress(Exception):  # The disk may be full.
                video.close()
        self._videos = {}
        with contextlib.suppress(OSError):
            self._opened.close()

    def _finished(self) -> Finished:
        features = self._layout.features
        columns = self._layout.columns
        n_rows = len(self._rows)
        values = {
            key: np.array([row[key] for row in self._rows], columns[key].dtype.replace("string", "O")).reshape(
                n_rows, -1
            )
            for key in self._rows[0]
        }
        self._interpolate(values)
        statistics = {v.key: _statistics(values[v.key], n_rows) for v in features.states + features.actions}
        for key, pixels in self._pixels.items():
            statistics[key] = _statistics(np.concatenate(pixels)[..., None, None] / 255, n_rows)
        arrays = {key: _arrow(table, columns[key]) for key, table in values.items()}
        arrays |= {key: pa.array(files) for key, files in self._depths.items()}
        return Finished(self._started, self._policy, arrays, self._sentences, dict(self._files), statistics)

    def _interpolate(self, values: dict[str, NDArray[Any]]) -> None:
        """A caller that takes whole chunks sends no observation for the control steps between two of them."""
        observed = np.flatnonzero(values[IS_OBSERVED])
        if len(observed) in (0, len(self._rows)):
            return
        steps = np.arange(len(self._rows))
        for key in (TIME, *(vector.key for vector in self._layout.features.states)):
            for column in values[key].T:
                column[:] = np.interp(steps, observed, column[observed])
        values[TIME][:, 0] += np.maximum(steps - observed[-1], 0) / self._layout.fps
