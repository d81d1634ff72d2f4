"""Video files: their frames' times, which frame belongs to each timestep, and decoding in order."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from vqtrain.config.features import Size
from vqtrain.data.frames import memo
from vqtrain.data.frames.depth import DepthCodes
from vqtrain.data.frames.frame_file import Decoded, FrameFile, Pixels, check_size
from vqtrain.files import refuse_lfs_pointer

SUFFIXES = tuple(f".{end}" for end in "mp4 mkv webm avi mov m4v mpg mpeg ts ogv nut flv ivf wmv gif h264 hevc".split())  # noqa: SIM905
READ_ERRORS = (OSError, ValueError, av.FFmpegError)
# No playlists, which would make FFmpeg open other files.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,ogg,nut,flv,ivf,asf,gif,h264,hevc,m4v"
_LONGEST_GAP_SECONDS = 0.25
# The share of its frames that an encoder under load may drop from a long recording.
MOST_LOST = 0.01
_PYAV = int(av.__version__.split(".")[0])
# PyAV 19 dropped this argument. Without it, earlier ones refuse a file whose tags are not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if _PYAV < 19 else {}
# From PyAV 17 on, each of our threads' scalers would start a thread for every core.
_ONE_THREAD: dict[str, Any] = {"threads": 1} if _PYAV >= 17 else {}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[InputContainer]:
    refuse_lfs_pointer(path)
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    with av.open(str(path.absolute()), options=options, **_ANY_TAGS) as container:
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise ValueError("it has no video stream that PyAV can decode")
        yield container


@dataclass
class Index:
    """What a video's packets tell without decoding. Frames are numbered in the order in which they are shown."""

    size: Size
    times: NDArray[np.float64]  # per frame, in seconds from the first
    packets: NDArray[np.int64]  # per frame, its packet's index in the file
    is_key: NDArray[np.bool_]  # per frame
    is_cut: bool  # whether the file ends before the frames that it announces
    turns: int  # the quarter turns to the left that its tag asks for; `size` is after them
    digests: NDArray[np.uint64]  # per packet, of its bytes and of the stream's settings
    is_deep: bool  # whether its first plane is grey, in more than eight bits

    @functools.cached_property
    def period(self) -> float:
        return float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.0


def read_index(path: Path) -> Index:
    def compute() -> memo.Facts:
        with _opened(path) as container:
            stream = container.streams.video[0]
            codec = stream.codec_context
            form = stream.codec_context.format
            size = check_size(codec.height, codec.width)
            settings = codec.name, codec.extradata, size, form and form.name, codec.colorspace, codec.color_range
            seed = xxh3_64_intdigest(repr(settings).encode())
            packets = [
                (p.pts, p.is_keyframe, p.is_discard, xxh3_64_intdigest(bytes(p), seed))
                for p in container.demux(stream)
                if p.size
            ]
            if all(pts is not None for pts, *_ in packets):
                times = np.array([pts for pts, *_ in packets], np.float64) * float(stream.time_base or 1)
            else:
                times = np.arange(len(packets)) / float(stream.guessed_rate or 25)
            order = np.array([n for n in np.argsort(times, kind="stable") if not packets[n][2]], np.int64)
            if not len(order):
                raise ValueError("it has no frames")
            return {
                "size": np.array(size),
                "times": times[order] - times[order[0]],
                "packets": order,
                "is_key": np.array([packets[place][1] for place in order]),
                "is_cut": np.array(["mp4" in container.format.name and len(packets) < stream.frames]),
                "digests": np.array([digest for *_, digest in packets], np.uint64),
                "is_deep": np.array([bool(form and not form.is_rgb and 8 < form.components[0].bits <= 16)]),
            }

    facts = memo.remembered("video packets", [path], compute)
    turns = int(memo.remembered("rotation", [path], lambda: {"turns": np.array([_turns(path)])})["turns"][0])
    memo.digest([path])  # Computed now for later use, while the file is in the page cache and we run in parallel.
    height, width = facts["size"].tolist()[:: -1 if turns % 2 else 1]
    per_frame = (facts["times"], facts["packets"], facts["is_key"])
    is_cut = bool(facts["is_cut"][0])
    return Index((height, width), *per_frame, is_cut, turns, facts["digests"], bool(facts["is_deep"][0]))


def _turns(path: Path) -> int:
    """Only a decoded frame shows the tag. A damaged one is reported when the cache is built."""
    with contextlib.suppress(av.FFmpegError, StopIteration), _opened(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        return round(next(container.decode(video=0)).rotation / 90) % 4
    return 0


def match_by_time(
    frame_times: NDArray[np.float64], row_times: NDArray[np.float64], period: float
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The frame nearest to each timestep, and the timesteps with no frame nearby. Raises ValueError if many are."""
    if not len(frame_times):
        raise ValueError("it has no frames for this episode")
    gaps = np.diff(row_times)
    if not np.isfinite(row_times).all() or (gaps < 0).any() or (len(gaps) and not gaps.any()):
        raise ValueError(f"it has {len(frame_times)} frames for {len(row_times)} rows, whose timestamps are unusable")
    nearest = np.searchsorted((frame_times[1:] + frame_times[:-1]) / 2, row_times)
    outside = (row_times < frame_times[0] - 0.99 * period) | (row_times > frame_times[-1] + 0.99 * period)
    in_gap = np.abs(frame_times[nearest] - row_times) > max(2 * period, _LONGEST_GAP_SECONDS)
    if len(uncovered := np.flatnonzero(outside | in_gap)) > MOST_LOST * len(row_times):
        raise ValueError(
            f"it does not cover the episode: it has {len(frame_times)} frames up to {frame_times[-1]:.2f} s for "
            f"{len(row_times)} rows, and none for row {uncovered[0]} at {row_times[uncovered[0]]:.2f} s"
        )
    return nearest, uncovered


@functools.lru_cache(maxsize=256)
def _scaler(thread: int) -> VideoReformatter:
    """One for each thread, since setting one up takes ten times as long as converting a frame."""
    return VideoReformatter()


@dataclass
class VideoFile(FrameFile):
    index: Index
    depth_codes: DepthCodes | None = None

    def content(self, episode: int) -> str:
        frames = self.frames[episode]
        packets = self._packets_for(self.frames[episode])
        stored = self.index.digests[packets].tobytes() + (self.index.packets[frames] - packets.start).tobytes()
        return f"{xxh3_128_hexdigest(stored)} {self.index.turns} {self.depth_codes}"

    def read(self, wanted: NDArray[np.int64], n_threads: int, size: Size | None = None) -> Decoded:
        is_wanted = np.zeros(len(self.index.times), bool)
        is_wanted[wanted] = True
        last_intact = -1
        for number, frame in self._decode(self._needed_packets(wanted), n_threads):
            # After a damaged frame, all are damaged up to the next key frame, since each is predicted from the last.
            if not frame.is_corrupt and (self.index.is_key[number] or number == last_intact + 1):
                last_intact = number
                if is_wanted[number]:
                    yield number, functools.partial(self._upright, frame, size)

    def _upright(self, frame: av.VideoFrame, size: Size | None) -> Pixels:
        scaler = _scaler(threading.get_ident())
        order = -1 if self.index.turns % 2 else 1
        if self.is_depth:
            pixels = self._depths(frame)
        elif size and size != self.size and (frame.height, frame.width)[::order] == self.size:
            height, width = size[::order]
            # Planar RGB, since for packed RGB the scaler gives each two pixels of a row one colour.
            pixels = scaler.reformat(frame, width, height, "gbrp", **_ONE_THREAD).to_ndarray()
        else:
            pixels = scaler.reformat(frame, format="rgb24", **_ONE_THREAD).to_ndarray()
        return np.ascontiguousarray(np.rot90(pixels, self.index.turns))

    def _depths(self, frame: av.VideoFrame) -> Pixels:
        plane = np.frombuffer(bytes(frame.planes[0]), ">u2" if frame.format.is_big_endian else "<u2")
        codes = plane.reshape(frame.height, -1, 1)[:, : frame.width]
        return self.depth_codes.depths(codes) if self.depth_codes else codes

    def _packets_for(self, frames: NDArray[np.int64]) -> slice:
        """From the key frame before `frames` to the last of them, so that damage elsewhere does no harm."""
        keys = np.flatnonzero(self.index.is_key[: frames.min() + 1])
        packets = self.index.packets[keys[-1] if len(keys) else 0 : frames.max() + 1]
        return slice(packets.min() if len(keys) else 0, packets.max() + 1)

    def _needed_packets(self, wanted: NDArray[np.int64]) -> NDArray[np.bool_]:
        """The episodes' packets. Where only the key frame of a group of pictures is wanted, the rest is skipped."""
        index = self.index
        needed = np.zeros(self.index.packets.max() + 1, bool)
        for frames in self.frames.values():
            needed[self._packets_for(frames)] = True
        groups = index.is_key.cumsum()
        is_spare = ~np.isin(groups, groups[wanted[~index.is_key[wanted]]])
        is_spare[wanted] = False
        # With B-frames, a group can depend on the next one's key frame.
        needed[index.packets[is_spare]] &= bool((np.diff(index.packets) < 0).any())
        return needed

    def _decode(self, needed: NDArray[np.bool_], n_threads: int) -> Iterator[tuple[int, av.VideoFrame]]:
        number_of_packet = np.full(len(needed), -1)
        number_of_packet[self.index.packets] = np.arange(len(self.index.packets))
        with _opened(self.path) as container:
            stream = container.streams.video[0]
            decoder = stream.codec_context
            decoder.thread_type = "AUTO"
            decoder.thread_count = n_threads
            decoder.options = {"err_detect": "crccheck+explode"}
            # Some containers store no display times. With B-frames, the decoder's output order then numbers the frames.
            in_file_order = bool((np.diff(self.index.packets) > 0).all())
            pending: list[int] = []
            for place, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
                if place >= len(needed):
                    break
                if not needed[place]:
                    continue
                # The decoder copies pts to the frame, so it can carry the frame's number through.
                packet.pts = int(number_of_packet[place])
                if packet.pts >= 0:
                    pending.append(packet.pts)
                is_last = place + 1 == len(needed) or not needed[place + 1]
                for sent in (packet, None) if is_last else (packet,):
                    try:
                        frames = decoder.decode(sent)
                    except av.FFmpegError:
                        in_file_order = False
                        continue
                    for frame in frames:
                        if frame.pts is not None and frame.pts >= 0:
                            yield pending.pop(0) if in_file_order and decoder.has_b_frames else frame.pts, frame
                if is_last:
                    decoder.flush_buffers()
                    pending.clear()
