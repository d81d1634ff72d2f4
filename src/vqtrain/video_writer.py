"""Writing frames as an H.264 video, which browsers and LeRobot both read."""

import io
from fractions import Fraction
from typing import IO

import av
import numpy as np
from numpy.typing import NDArray


def even_size(height: int, width: int) -> tuple[int, int]:
    """H.264 needs even sides."""
    return height + height % 2, width + width % 2


class VideoStream:
    """Writes to an open file. Frames are scaled to `size`, or else to the first frame's."""

    def __init__(
        self, file: IO[bytes], fps: float, options: dict[str, str], size: tuple[int, int] | None = None
    ) -> None:
        self._container = av.open(file, "w", format="mp4")
        self._stream = self._container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        # One thread, so that the same frames give the same bytes on any machine.
        self._stream.codec_context.thread_count = 1
        self._size = size
        self._is_empty = True

    def add(self, frame: NDArray[np.uint8]) -> None:
        if self._is_empty:
            codec = self._stream.codec_context
            codec.height, codec.width = even_size(*(self._size or frame.shape[:2]))
            self._is_empty = False
        self._container.mux(
            self._stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24"))
        )

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode(None))


class VideoWriter(VideoStream):
    """Writes to memory."""

    def __init__(self, fps: float, quality: int = 23) -> None:
        """`quality` is x264's CRF: lower is better."""
        self._content = io.BytesIO()
        super().__init__(self._content, fps, {"crf": str(quality), "preset": "veryfast"})

    def finish(self) -> bytes:
        self.close()
        return self._content.getvalue()
