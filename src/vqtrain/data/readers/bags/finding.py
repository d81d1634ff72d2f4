"""Which of a source's files are bags."""

import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from vqtrain.data.readers.source import FileSource, Source

_METADATA = "metadata.yaml"
_ROS_1 = (".bag", ".bag.active")
_ROS_2 = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")


class Bag(NamedTuple):
    path: Path
    parts: list[Path]  # what is opened: a folder with its metadata, or else each file
    files: list[Path]


def _in_natural_order(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]


def find_bags(source: Source) -> list[Bag]:
    """In the order of their names. After a crash, a ROS 2 bag's folder has no metadata."""
    by_name: dict[PurePosixPath, list[str]] = {}
    for file in sorted((file for file in source.files if file.endswith(_ROS_1 + _ROS_2)), key=_in_natural_order):
        path = PurePosixPath(file)
        # The recorder names the files of a bag after its folder.
        folder_name = path.parent.name or source.root.resolve().name
        is_named_as_a_part = re.fullmatch(rf"(\d+_)?{re.escape(folder_name)}_[\d_-]+\..+", path.name)
        is_part = (path.parent / _METADATA).as_posix() in source.files or (is_named_as_a_part and path.parent.name)
        is_in_a_bag = file.endswith(_ROS_2) and is_part and not isinstance(source, FileSource)
        by_name.setdefault(path.parent if is_in_a_bag else path, []).append(file)
    bags = []
    for name, files in by_name.items():
        metadata = (name / _METADATA).as_posix()
        files += [metadata] if metadata in source.files else []
        source.fetch(files)
        paths = list(map(source.path, files))
        bags.append(Bag(source.root / name, [source.root / name] if metadata in files else paths, paths))
    return bags
