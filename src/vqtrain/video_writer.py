"""Writing frames as an H.264 video, which browsers and LeRobot both read."""

import io
from fractions import Fraction

import av
import numpy as np
from numpy.typing import NDArray


class VideoWriter:
    def __init__(self, fps: float, quality: int = 23) -> None:
        """`quality` is x264's CRF: lower is better."""
        self._content = io.BytesIO()
        self._container = av.open(self._content, "w", format="mp4")
        rate = Fraction(fps).limit_denominator(1001)
        self._stream = self._container.add_stream("libx264", rate, {"crf": str(quality), "preset": "veryfast"})
        # One thread, so that the same frames give the same bytes on any machine.
        self._stream.codec_context.thread_count = 1
        self._is_empty = True

    def add(self, frame: NDArray[np.uint8]) -> None:
        if self._is_empty:
            codec = self._stream.codec_context
            codec.height, codec.width = (side + side % 2 for side in frame.shape[:2])
            self._is_empty = False
        self._container.mux(
            self._stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24"))
        )

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._content.getvalue()
