"""Reads an episode of a recording exactly as it was saved. The readers in `data/` would repair and subsample it."""

import io
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from vqtrain.errors import UsageError, first_line
from vqtrain.files import inside
from vqtrain.recorder.folder import POLICY_KEY, RecordingFolder
from vqtrain.recorder.layout import Row


class RecordedEpisode:
    def __init__(self, folder: RecordingFolder, index: int) -> None:
        self.folder = folder
        self.index = index
        self.info = folder.info
        entry = folder.entry(index)
        self.success: bool | None = entry["success"]
        self.task: str = entry["tasks"][0]
        self._table = folder.rows(index)
        self.cameras: list[str] = self.info[POLICY_KEY]["cameras"]

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def column(self, key: str) -> NDArray[Any]:
        """(timesteps,), or (timesteps, width) for a column of lists."""
        array = self._table[key].combine_chunks()
        if pa.types.is_fixed_size_list(array.type):
            return np.array(array.flatten()).reshape(len(self), -1)
        return np.array(array)

    def joined(self, keys: list[str]) -> NDArray[np.float32]:
        return np.column_stack([np.zeros((len(self), 0), np.float32), *map(self.column, keys)])

    def rows(self) -> Iterator[Row]:
        columns = {key: self.column(key) for key in self._table.column_names if key not in self.cameras}
        return ({key: values[index] for key, values in columns.items()} for index in range(len(self)))

    def images(self, key: str) -> Iterator[NDArray[Any]]:
        """RGB images (H, W, 3), or depths (H, W, 1)."""
        if key in self._table.column_names:
            for cell in self._table[key]:
                yield np.asarray(Image.open(io.BytesIO(cell["bytes"].as_py()), formats=["TIFF"]))[..., None]
            return
        root = self.folder.root
        path = inside(root, self.folder.video_path(self.index, key).relative_to(root).as_posix())
        try:
            with path.open("rb") as file, av.open(file, "r", format="mp4") as container:
                for frame in container.decode(video=0):
                    yield frame.to_ndarray(format="rgb24")
        except (OSError, av.FFmpegError) as error:
            raise UsageError(f"Cannot read {path}: {first_line(error)}. Restore it from a good copy.") from error
