"""Detects a source's format from its files, and passes it to that format's reader."""

import os
import re
from collections.abc import Iterator
from typing import Any

from vqtrain.config.commands import DatasetConfig
from vqtrain.config.features import Features
from vqtrain.data.findings import Findings
from vqtrain.data.frames import video
from vqtrain.data.readers.arrays import hdf5
from vqtrain.data.readers.arrays.archive import Archive
from vqtrain.data.readers.arrays.reader import read_archive
from vqtrain.data.readers.arrays.replay_buffer import buffers_among, open_replay_buffer
from vqtrain.data.readers.arrays.table_sources import SAVED, SAVED_SPLITS, HuggingFaceTable, open_parquet, open_saved
from vqtrain.data.readers.arrays.tables import open_table
from vqtrain.data.readers.bags.finding import find_bags
from vqtrain.data.readers.lerobot.lance import is_lance, unpacked
from vqtrain.data.readers.lerobot.reader import read_lerobot
from vqtrain.data.readers.selection import EpisodeChoice
from vqtrain.data.readers.source import INFO, FileSource, HubSource, Source, open_sources
from vqtrain.data.readers.trimming import check_trimmed_episodes, trim_ends
from vqtrain.data.recording import Recording
from vqtrain.errors import UsageError, import_extra

_FORMATS = (
    "a LeRobot dataset, ROS bags, HDF5 files, a zarr replay buffer or its zip, Parquet tables "
    "or a folder from save_to_disk"
)


def read_each(
    config: DatasetConfig, handed: Any, n_threads: int, findings: Findings, policy: Features | None = None
) -> Iterator[tuple[Recording | None, set[int], set[str]]]:
    """For each dataset: its chosen episodes, if any is usable; the numbers of all of them; and the sentences seen.

    `handed` is a `datasets.Dataset`, or None for those that `config` names. Bags are read as `policy`'s were.
    """
    offset = 0
    for source in open_sources(config) if handed is None else [None]:
        choice = EpisodeChoice(config, offset)
        if source and INFO in source.files:
            recording, numbers = read_lerobot(
                unpacked(source) if is_lance(source) else source, config, choice, n_threads, findings
            )
        elif source and (bags := find_bags(source)):
            import_extra("rosbags", "ros")
            from vqtrain.data.readers.bags.reader import read_bags

            recording = read_bags(source.name, bags, config, choice, policy, findings)
            numbers = {offset + episode for episode in range(len(bags))}
        else:
            archive = _open_archive(source, findings) if source else open_table(HuggingFaceTable(handed), findings)
            recording = read_archive(archive, config, choice, findings)
            numbers = {offset + episode for episode in archive.episodes}
        if recording:
            trim_ends(recording, config.trim_end, findings)
        if source and offset:
            findings.note(f"The episodes of {source.name} are numbered from {offset} in flags.")
        offset = max(numbers, default=offset - 1) + 1
        yield recording, numbers, choice.sentences_seen
    check_trimmed_episodes(config.trim_end, offset)


def _open_archive(source: Source, findings: Findings) -> Archive:
    def ending_in(*suffixes: str) -> list[str]:
        return [file for file in source.files if file.lower().endswith(suffixes)]

    _refuse_part_of_lerobot(source)
    if SAVED in source.files or SAVED_SPLITS in source.files:
        return open_table(open_saved(source, findings), findings)
    if isinstance(source, FileSource) and ending_in(".zip"):
        return open_replay_buffer(source, findings)
    kinds = {"zarr": buffers_among(source.files), "HDF5": ending_in(*hdf5.SUFFIXES), "Parquet": ending_in(".parquet")}
    found = {kind: files for kind, files in kinds.items() if files}
    if len(found) > 1 or len({os.path.dirname(file) for file in kinds["HDF5"]}) > 1:
        examples = sorted({files[end] for files in found.values() for end in (0, -1)})
        raise UsageError(
            f"{source.name} holds several datasets (see {', '.join(examples)}). Name one of them, or give a list."
        )
    if found and (videos := ending_in(*video.SUFFIXES)):
        findings.warn(f"Videos next to the arrays, such as {videos[0]}, are not read.")
    if "zarr" in found:
        return open_replay_buffer(source, findings)
    if "HDF5" in found:
        return hdf5.open_hdf5(source, found["HDF5"], findings)
    if "Parquet" in found:
        return open_table(open_parquet(source, found["Parquet"], findings), findings)
    examples = ending_in(".zip") or source.files
    holds = f"files such as {examples[0]}" if examples else "nothing"
    raise UsageError(
        f"{source.name} is not a dataset: it has no {INFO}, and holds {holds}. Point --dataset.root at {_FORMATS}."
    )


def _refuse_part_of_lerobot(source: Source) -> None:
    """Read as plain tables, it would silently lose its cameras."""
    is_local = not isinstance(source, HubSource | FileSource)
    near = [parent for parent in source.root.absolute().parents if is_local and os.path.exists(parent / INFO)]
    near += [source.root / file.removesuffix(INFO) for file in source.files if file.endswith(f"/{INFO}")]
    has_tables = any(file.endswith(".parquet") for file in source.files)
    if near or (has_tables and any(re.match(r"(meta|videos)/", file) for file in source.files)):
        hint = f"Did you mean {near[0]}?" if near else "Restore that file, or check the name and --dataset.revision."
        raise UsageError(f"{source.name} is not a LeRobot dataset: it has no {INFO}. {hint}")
