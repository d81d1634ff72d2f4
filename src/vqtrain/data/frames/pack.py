"""One file of the cache: the resized frames of some episodes, then an index of them. It never changes once written."""

import contextlib
import os
import sys
import threading
import weakref
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from vqtrain.config.features import Size
from vqtrain.errors import RunError
from vqtrain.files import rename

RAW = ".rgb"
COMPRESSED = ".zst"
# One for each frame, by episode and then by timestep ("row"). `episode` is a digest of all that affects its pixels.
_ENTRY = np.dtype([(name, "<u8") for name in ("episode", "row", "offset", "length", "checksum")])
_COUNT_BYTES = 8

Frames = NDArray[np.uint8]
Entries = NDArray[np.void]


def _compress(frame: Frames) -> bytes:
    """Lossless, so that compression never changes a run. Stores differences between channels and between rows."""
    planes = np.moveaxis(frame, 2, 0).copy()
    planes[::2] -= planes[1]
    return bytes(pa.Codec("zstd", 1).compress(np.diff(planes, axis=1, prepend=np.uint8(0)).tobytes()))


def _expand(contents: list[bytes], size: Size) -> Frames:
    codec = pa.Codec("zstd")
    planes = np.empty((len(contents), 3, *size), np.uint8)
    for frame, content in zip(planes, contents, strict=True):
        frame[:] = np.frombuffer(codec.decompress(content, frame.size), np.uint8).reshape(frame.shape)
    for row in range(1, size[0]):  # Several times faster than cumsum.
        planes[:, :, row] += planes[:, :, row - 1]
    red, green, blue = planes.swapaxes(0, 1)
    return np.stack([red + green, green, blue + green], axis=-1)


class PackWriter:
    """Takes frames in any order, from any thread. Not memory-mapped: on a full disk, that would crash."""

    def __init__(self, file: IO[bytes], is_compressed: bool) -> None:
        self.file = file
        self.is_compressed = is_compressed
        self.n_bytes = 0
        self._entries: list[tuple[int, ...]] = []
        self._lock = threading.Lock()

    def add(self, frame: Frames, places: list[tuple[int, int]]) -> None:
        """`places` are the episodes and timesteps that use this frame."""
        content = _compress(frame) if self.is_compressed else frame.tobytes()
        checksum = xxh3_64_intdigest(content)
        with self._lock:
            self.file.write(content)
            self._entries += [(*place, self.n_bytes, len(content), checksum) for place in places]
            self.n_bytes += len(content)

    def finish(self, whole_episodes: set[int]) -> Path:
        """Name the file by the digest of its index, which a reader checks."""
        entries = np.array(sorted(entry for entry in self._entries if entry[0] in whole_episodes), _ENTRY)
        self.file.write(entries.tobytes() + len(entries).to_bytes(_COUNT_BYTES, "little"))
        self.file.close()
        # Not flushed: data that a power cut damages fails its checksum, and is decoded again.
        partial = Path(self.file.name)
        name = xxh3_128_hexdigest(entries.tobytes()) + (COMPRESSED if self.is_compressed else RAW)
        rename(partial, partial.with_name(name), patience=30)
        return partial.with_name(name)


def _lock(descriptor: int, is_shared: bool) -> None:
    """Windows needs none, since it removes no file that is open."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def remove_if_unused(path: Path) -> bool:
    with contextlib.suppress(OSError):
        with path.open("rb") as file:
            _lock(file.fileno(), is_shared=False)
        path.unlink()
        return True
    return False


class Pack:
    """While this object lives, its file is not evicted. Raises ValueError if the file's index is damaged.

    It is not memory-mapped: if another program cut the file short, reading the mapping would kill the process.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        self._seeking = threading.Lock()
        weakref.finalize(self, self._file.close)
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            _lock(self._file.fileno(), is_shared=True)
        entries = self._read_index()
        keys, starts = np.unique(entries["episode"], return_index=True)
        self.episodes: dict[int, Entries] = dict(zip(keys.tolist(), np.split(entries, starts[1:]), strict=True))

    def _read(self, offset: int, length: int) -> bytes:
        with self._seeking:
            self._file.seek(offset)
            return self._file.read(length)

    def _read_index(self) -> Entries:
        end = max(0, os.fstat(self._file.fileno()).st_size - _COUNT_BYTES)
        length = int.from_bytes(self._read(end, _COUNT_BYTES), "little") * _ENTRY.itemsize
        index = self._read(end - length, length) if length <= end else b""
        if not index or xxh3_128_hexdigest(index) != self.path.stem:
            raise ValueError("its index is damaged")
        return np.frombuffer(index, _ENTRY)

    def is_intact(self, episode: int) -> bool:
        spans = self.episodes[episode][["offset", "length", "checksum"]].tolist()
        return all(xxh3_64_intdigest(self._read(offset, length)) == checksum for offset, length, checksum in spans)

    def take(self, entries: Entries, size: Size) -> Frames:
        """The frames (B, H, W, 3) of these entries."""
        contents = [self._read(offset, length) for offset, length in entries[["offset", "length"]].tolist()]
        if sum(map(len, contents)) < entries["length"].sum():
            raise self._damage_error("cut short")
        if self.path.suffix == RAW:
            return np.frombuffer(bytearray().join(contents), np.uint8).reshape(-1, *size, 3)
        try:
            return _expand(contents, size)
        except (OSError, pa.ArrowException) as error:
            raise self._damage_error("damaged") from error

    def _damage_error(self, how: str) -> RunError:
        return RunError(
            f"The frame cache's file {self.path} was {how} while in use. Run the command again, with --resume=true "
            "if it was training: the frames are then decoded again."
        )
