"""Facts about files, such as their digests, remembered for as long as the files do not change."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from vqtrain.files import PARTIAL, cache_folder, sha256

Facts = dict[str, NDArray[Any]]


def remembered(topic: str, paths: list[Path], compute: Callable[[], Facts]) -> Facts:
    # The change time is updated by every write, even one that restores the size and the modification time.
    identity = [(str(p.absolute()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for p in paths for s in [p.stat()]]
    memo = cache_folder() / "facts" / hashlib.sha256(repr((topic, identity)).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, SafetensorError):
        return dict(load(memo.read_bytes()))
    facts = compute()
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        partial = memo.with_suffix(f".{os.getpid()}{PARTIAL}")
        partial.write_bytes(save(facts))
        partial.replace(memo)
    return facts


def digest(paths: list[Path]) -> str:
    """A digest of the files' contents."""

    def compute() -> Facts:
        joined = hashlib.sha256("".join(map(sha256, paths)).encode())
        return {"digest": np.frombuffer(joined.digest(), np.uint8)}

    return remembered("digest", paths, compute)["digest"].tobytes().hex()
