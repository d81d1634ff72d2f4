"""The folder of packs: finding the episodes that it has, adding those that it lacks, and keeping within its limit."""

import contextlib
import math
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import Timeout

from vqtrain import console
from vqtrain.data.findings import Findings
from vqtrain.data.frames.decoding import Footage, PackBuilder
from vqtrain.data.frames.pack import COMPRESSED, RAW, Pack, remove_if_unused
from vqtrain.device import one_thread_each
from vqtrain.errors import UsageError
from vqtrain.files import PARTIAL, cache_folder
from vqtrain.locks import lock_at

_DEFAULT_GIGABYTES = 20
# Left free for checkpoints, which often share the disk.
_RESERVE = 10**9
_USUAL_COMPRESSION = 2
# The folder may hold the user's files too, and only those with these names are ever removed.
PACK_NAME = rf"[0-9a-f]{{32}}(\{RAW}|\{COMPRESSED})"
_UNFINISHED_NAME = rf"\d+\{PARTIAL}"


def size_limit() -> float:
    given = os.environ.get("VQTRAIN_CACHE_GB") or _DEFAULT_GIGABYTES
    with contextlib.suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise UsageError(f"VQTRAIN_CACHE_GB must be a number of gigabytes, such as 50, not {given!r}.")


class FrameCache:
    """Gathers the packs that hold the cameras' episodes."""

    def __init__(self, cameras: list[Footage], n_workers: int, findings: Findings) -> None:
        self.cameras = cameras
        self.n_workers = n_workers
        self.findings = findings
        self.folder = cache_folder() / "frames"
        self.limit = size_limit()
        self.packs: dict[int, Pack] = {}  # by episode key
        self._wanted = {key for footage in cameras for key in footage.keys.values()}

    def fill(self) -> bool:
        """Whether every episode is now there. An image that cannot be decoded is added to the findings."""
        try:
            self._scan()
            if self._wanted - self.packs.keys():
                with self._building():
                    self._scan()  # Another process may have built them meanwhile.
                    self._build()
        except OSError as error:
            raise UsageError(
                f"Cannot write the frame cache in {cache_folder()}: {error.strerror or error}. "
                "Free some space there, or set VQTRAIN_CACHE to another folder."
            ) from error
        return self._wanted <= self.packs.keys()

    def _named(self, pattern: str) -> list[Path]:
        return [path for path in self.folder.glob("*") if re.fullmatch(pattern, path.name)]

    def _oldest_first(self) -> dict[Path, int]:
        """Each pack's size. A pack's modification time is the time of its last use."""
        found = []
        for path in self._named(PACK_NAME):
            with contextlib.suppress(FileNotFoundError):
                found.append((path.stat().st_mtime_ns, path, path.stat().st_size))
        return {path: size for _, path, size in sorted(found)}

    def _scan(self) -> None:
        for path in reversed(self._oldest_first()):
            if self._wanted - self.packs.keys() and not self._adopt(path):
                with contextlib.suppress(OSError):
                    path.unlink()

    def _adopt(self, path: Path) -> bool:
        """Use the pack's episodes that we need. False if it is damaged."""
        try:
            pack = Pack(path)
        except (FileNotFoundError, PermissionError):
            return True
        except ValueError:
            return False
        keys = list((self._wanted - self.packs.keys()) & pack.episodes.keys())
        with ThreadPoolExecutor(self.n_workers) as pool:
            if not all(pool.map(pack.is_intact, keys)):
                self.findings.warn(f"The frame cache's file {path} is damaged, so its frames are decoded again.")
                return False
        self.packs |= dict.fromkeys(keys, pack)
        if keys:
            with contextlib.suppress(OSError):
                path.touch()
        return True

    def _missing(self, footage: Footage) -> list[int]:
        """The episodes that are not cached. Of several with the same images, only one."""
        return list({key: episode for episode, key in footage.keys.items() if key not in self.packs}.values())

    def _build(self) -> None:
        total = sum(footage.n_bytes(list(footage.keys)) for footage in self.cameras)
        needed = sum(footage.n_bytes(self._missing(footage)) for footage in self.cameras)
        if not needed:
            return
        self._evict(needed if total <= self.limit else needed / _USUAL_COMPRESSION)
        is_compressed = total > self.limit or needed + _RESERVE > shutil.disk_usage(self.folder).free
        if is_compressed:
            bound = "its limit, VQTRAIN_CACHE_GB" if total > self.limit else "the free space on its disk"
            console.say(
                f"Note: The frames take {console.size_in_words(total)}, which exceeds {bound}, so the cache keeps them "
                "compressed. The results are the same, but training is a little slower."
            )
        for footage in self.cameras:
            builder = PackBuilder(footage, self._missing(footage), self.n_workers)
            if builder.n_timesteps and (path := builder.build(self.folder, is_compressed, self.findings)):
                self._adopt(path)
        self._evict(0)

    def _evict(self, needed: float) -> None:
        sizes = self._oldest_first()
        short_of_disk = needed + _RESERVE - shutil.disk_usage(self.folder).free if needed else -math.inf
        excess = max(sum(sizes.values()) + needed - self.limit, short_of_disk)
        ours = {pack.path for pack in self.packs.values()}
        for path, size in sizes.items():
            if excess > 0 and path not in ours and remove_if_unused(path):
                excess -= size

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        """Hold the cache's lock. Any half-written file then belongs to a dead process, and is removed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = lock_at(self.folder / ".lock")
        try:
            lock.acquire(timeout=2)
        except Timeout:
            console.say("Waiting for another process, which is building the frame cache.")
            lock.acquire(timeout=-1)
        try:
            for leftover in self._named(_UNFINISHED_NAME):
                leftover.unlink()
            with one_thread_each():
                yield
        finally:
            lock.release()
