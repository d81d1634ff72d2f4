"""Crash-safe file writes, and reads that no path or link can redirect outside their folder."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from vqtrain.errors import UsageError, first_line

LARGEST_JSON = 64 * 2**20


def cache_folder() -> Path:
    return Path(os.environ.get("VQTRAIN_CACHE") or platformdirs.user_cache_dir("vqtrain", False)).expanduser()


def inside(folder: Path, name: str) -> Path:
    """`folder / name`, unless that leads out of the folder. The Hub cache's links to its blobs are allowed."""
    root = Path(os.path.realpath(folder))
    target = Path(os.path.realpath(root / name.replace("\0", "")))
    if target.is_relative_to(root) and "\0" not in name:
        return folder / name
    # The Hub's layout is <cache>/<repository>/snapshots/<commit>, with blobs in the repository or the cache.
    repositories = [parent.parent for parent in root.parents if parent.name == "snapshots"]
    stores = [base / "blobs" for repository in repositories for base in (repository, repository.parent)]
    if Path(os.path.abspath(root / name)).is_relative_to(root) and any(map(target.is_relative_to, stores)):
        return folder / name
    raise UsageError(f"{name} points outside {folder}, so it is not read. Put the file itself in that folder.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        if path.stat().st_size > LARGEST_JSON:
            raise ValueError(f"it is larger than the limit of {LARGEST_JSON >> 20} MiB")
        refuse_lfs_pointer(path)
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else first_line(error)
        raise UsageError(f"Cannot read {path}: {reason}. Restore it from a good copy.") from error
    return content


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer, not the file itself (run `git lfs pull`)")


def json_bytes(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: Path) -> None:
    """Write a file, or a folder's entries, through to the disk."""
    # Some systems cannot open or flush a folder.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


PARTIAL = ".partial"
"""The suffix of whatever is still being written."""


def rename(source: Path, target: Path, patience: float = 2.0) -> None:
    """Retries, because Windows refuses while either path is open, and virus scanners briefly open every new file."""
    deadline = time.monotonic() + patience
    while True:
        try:
            (os.rename if source.is_dir() else os.replace)(source, target)
            return
        except PermissionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically: a reader, even after a crash, finds either the old file or the complete new one."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        temporary.write_bytes(content)
        flush(temporary)
        rename(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def dated_folder(kind: str, name: str = "") -> Path:
    """A new `outputs/<kind>/<date>/<time>_<name>`."""
    safe_name = re.sub(r"[^\w.-]+", "_", name)[:100]
    stem = Path("outputs", kind, time.strftime("%Y-%m-%d"), f"{time.strftime('%H-%M-%S')}_{safe_name}".rstrip("_"))
    numbered = (stem.with_name(f"{stem.name}_{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([stem], numbered) if not path.exists())


@contextlib.contextmanager
def writing_to(output_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write to {output_dir}: {error.strerror or error}. Choose another --output_dir."
        ) from error
