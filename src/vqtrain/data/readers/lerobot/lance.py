"""A LeRobot dataset in Lance's format. It is unpacked once into the cache, as Parquet tables and videos."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vqtrain import console
from vqtrain.data.readers.marks import INTERVENTION, SUCCESS
from vqtrain.data.readers.source import INFO, Source
from vqtrain.errors import UsageError, first_line, import_extra
from vqtrain.files import PARTIAL, cache_folder, flush, inside, json_bytes, read_json, rename
from vqtrain.locks import lock_at

_FRAMES = "frames"
_VIDEOS = "videos"
_BLOBS = "video_bytes"
_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_ROWS_IN_A_GROUP = 1024


def is_lance(source: Source) -> bool:
    return any(file.startswith(f"{_FRAMES}.lance/") for file in source.files)


def unpacked(source: Source) -> Source:
    lancedb = import_extra("lancedb", "lance")
    files = [file for file in source.files if file.startswith(("meta/", f"{_FRAMES}.lance/", f"{_VIDEOS}.lance/"))]
    source.fetch(files)
    identity = [
        (str(path.absolute()), path.stat().st_size, path.stat().st_ctime_ns) for path in map(source.path, files)
    ]
    root = cache_folder() / "lance" / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    partial = root.with_suffix(PARTIAL)
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        with lock_at(root.parent / ".lock").acquire(timeout=-1):
            if not root.exists():
                console.say(f"Unpacking {source.name} into {root}.")
                shutil.rmtree(partial, ignore_errors=True)
                _unpack(source, lancedb.connect(source.root.absolute()), partial)
                for path in partial.rglob("*"):
                    flush(path)
                rename(partial, root)
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UsageError(
            f"Cannot unpack the Lance dataset {source.name} into {root.parent}: {first_line(error)}. Check that it is "
            "complete, and that there is space; VQTRAIN_CACHE chooses another folder."
        ) from error
    names = [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
    return Source(source.name, root, sorted(names))


def _created(folder: Path, name: str) -> Path:
    path = inside(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _unpack(source: Source, database: Any, folder: Path) -> None:
    for file in (file for file in source.files if file.startswith("meta/")):
        shutil.copyfile(source.path(file), _created(folder, file))
    info = read_json(folder / INFO)
    (folder / INFO).write_bytes(json_bytes(info | {"data_path": _DATA_PATH, "video_path": _VIDEO_PATH}))

    # Lance writes the dots in a column's name as underscores.
    dotted = {name.replace(".", "_"): name for name in (*SUCCESS, *INTERVENTION, *info.get("features", {}))}
    batches = database.open_table(_FRAMES).search().limit(None).to_batches(_ROWS_IN_A_GROUP)
    schema = pa.schema([field.with_name(dotted.get(field.name, field.name)) for field in batches.schema])
    with pq.ParquetWriter(_created(folder, _DATA_PATH.format(chunk_index=0, file_index=0)), schema) as writer:
        for batch in batches:
            writer.write_batch(pa.RecordBatch.from_arrays(batch.columns, schema=schema))

    if any(file.startswith(f"{_VIDEOS}.lance/") for file in source.files):
        videos = database.open_table(_VIDEOS)
        listing = videos.search().select(["video_key", "chunk_index", "file_index"]).with_row_id(True).limit(None)
        for row in listing.to_list():
            [blob] = videos.fetch_blob_files(_BLOBS, [row["_rowid"]])
            with _created(folder, _VIDEO_PATH.format(**row)).open("wb") as video:
                shutil.copyfileobj(blob, video)
