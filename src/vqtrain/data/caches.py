"""`vqtrain cache`: the size of what vqtrain keeps on disk, and clearing it. All of it can be rebuilt."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from vqtrain import console
from vqtrain.data.frames.cache import PACK_NAME, size_limit
from vqtrain.data.frames.pack import remove_if_unused
from vqtrain.files import cache_folder

_DIGEST = "[0-9a-f]{32}"


class Cache(NamedTuple):
    folder: str
    # The folder may hold the user's files too. Only entries with these names are counted or removed.
    names: str
    content: str

    def entries(self) -> list[Path]:
        return [path for path in (cache_folder() / self.folder).glob("*") if re.fullmatch(self.names, path.name)]


_CACHES = [
    Cache("frames", PACK_NAME, "decoded and resized video frames"),
    Cache("facts", _DIGEST, "checksums and indexes of dataset files"),
    Cache("lance", _DIGEST, "unpacked Lance datasets"),
    Cache("hub", rf"{_DIGEST}\.json", "file lists of Hub datasets, for offline use"),
    Cache("demo", r"detour-v\d+", "the demo's dataset"),
]


def _size(entries: list[Path]) -> int:
    total = 0
    for entry in entries:
        for path in entry.rglob("*") if entry.is_dir() and not entry.is_symlink() else [entry]:
            with contextlib.suppress(FileNotFoundError):  # Another process may be evicting it.
                total += path.lstat().st_size
    return total


def show() -> None:
    sizes = [_size(cache.entries()) for cache in _CACHES]
    rows = [[c.folder, console.size_in_words(size), c.content] for c, size in zip(_CACHES, sizes, strict=True)]
    rows.append(["total", console.size_in_words(sum(sizes)), ""])
    console.say(f"Caches in {console.one_line(str(cache_folder()))}:\n{console.table(rows)}")
    console.say(
        f"The frames are limited to {console.size_in_words(size_limit())}. `vqtrain cache clear` removes it all."
    )
    console.say("Downloads from the Hub are in the Hub's own cache: see `hf cache --help`.")


def clear() -> None:
    def entries() -> list[Path]:
        return [entry for cache in _CACHES for entry in cache.entries()]

    before = _size(entries())
    for entry in entries():
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            remove_if_unused(entry)
    left = _size(entries())
    console.say(f"Removed {console.size_in_words(before - left)} from {console.one_line(str(cache_folder()))}.")
    if left:
        console.say(f"{console.size_in_words(left)} is left, because a run is using it or it is read-only.")
