"""HDF5 with a group for each episode (`data/demo_N`, or ManiSkill's `traj_N`), or a file for each, as ACT writes."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vqtrain.data.findings import Findings
from vqtrain.data.readers.arrays.archive import Archive, Column, Episode, kind_of
from vqtrain.data.readers.arrays.layouts import aligned
from vqtrain.data.readers.numbers import mark, number, rate
from vqtrain.data.readers.source import Source
from vqtrain.errors import UsageError, first_line, import_extra
from vqtrain.files import refuse_lfs_pointer

SUFFIXES = (".hdf5", ".h5", ".hdf")
_CAMERA = re.compile(r"image|rgb|cam|depth", re.IGNORECASE)
_SENTENCES = ("language_instruction", "language_raw", "instruction", "task", "prompt")
# No vector is this wide, and no encoded image this short.
_SHORTEST_IMAGE = 64


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    h5py = import_extra("h5py", "hdf5")
    try:
        refuse_lfs_pointer(path)
        with h5py.File(path, "r", locking=False) as file:  # NFS may have no locks.
            yield file
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"it is cut short, damaged or still being written ({first_line(error)})") from error


def _refuse_outside(file: Any, path: Path) -> None:
    h5py = import_extra("h5py", "hdf5")

    def leads_out(name: str, link: Any) -> str | None:
        item = file[name] if isinstance(link, h5py.HardLink) else None
        is_borrowed = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if is_borrowed or isinstance(link, h5py.ExternalLink) else None

    if name := file.visititems_links(leads_out):
        raise UsageError(f"{name} in {path} points outside that file, so it is not read. Copy the data into the file.")


def _read(path: Path, name: str, is_encoded: bool, rows: slice) -> Any:
    with _opened(path) as file:
        array = file[name]
        # What was never written reads as zeros.
        n_chunks = math.prod(-(-side // part) for side, part in zip(array.shape, array.chunks or (), strict=False))
        if array.id.get_num_chunks() < n_chunks if array.chunks else not array.id.get_storage_size():
            raise ValueError("part of it was never written, perhaps because the recording crashed")
        if not is_encoded:
            values = array[rows]
            return values[:, 0] if values.ndim == 5 else values
        # As bytes, since NumPy would drop the zeros with which a fixed-width string ends.
        cells = array[rows].view(np.uint8).reshape(-1, array.dtype.itemsize) if array.dtype.kind == "S" else array[rows]
        return [bytes(cell) for cell in cells]


def _columns(group: Any, path: Path) -> dict[str, Column]:
    columns = {}
    names = list[str]()
    group.visit_links(names.append)
    # ALOHA and RoboTwin pass RGB images to OpenCV's encoder, which treats them as BGR.
    swaps_colours = "compress_len" in group or "joint_action" in group or bool(number(_stated(group.attrs, "compress")))
    for name in names:
        shape = getattr(array := group.get(name), "shape", None)
        if not shape or name.startswith(("next_obs/", "compress_len")) or name in _SENTENCES:
            continue
        is_padded = array.dtype == np.uint8 and array.ndim == 2 and shape[1] >= _SHORTEST_IMAGE
        is_encoded = bool(_CAMERA.search(name)) and (is_padded or (array.ndim == 1 and array.dtype.kind in "OSV"))
        address = f"{group.name}/{name}"
        read = functools.partial(_read, path, address, is_encoded)
        if is_encoded:
            columns[name] = Column("frames", shape[:1], read, address, lambda: [path], swaps_colours)
        else:
            shape = (shape[0], *shape[2:]) if len(shape) == 5 and shape[1] == 1 else shape  # A stack of one image.
            kind = kind_of(shape[1:]) if array.dtype.kind in "biuf" else "other"
            columns[name] = Column(kind, shape, read, address, lambda: [path])
    return columns


def _stated(attributes: Any, name: str, *keys: str) -> Any:
    """An attribute, or a value within the JSON that it holds."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        value = (
            functools.reduce(lambda node, key: node[key], keys, json.loads(attributes[name]))
            if keys
            else attributes[name]
        )
        return value.decode() if isinstance(value, bytes) else value
    return None


def _sentence(*groups: Any) -> str:
    places = [("problem_info", "language_instruction"), ("ep_meta", "lang"), *((name,) for name in _SENTENCES)]
    found = [_stated(group.attrs, *place) for group in groups for place in places]
    for name in _SENTENCES:
        array = groups[0].get(name)
        if getattr(array, "size", 0) and array.dtype.kind in "OS":
            found.append(array.asstr(errors="replace")[(0,) * array.ndim])
    return next((sentence.strip('"') for sentence in found if isinstance(sentence, str)), "")


def _episode(path: Path, findings: Findings, group: Any, *above: Any) -> Episode:
    success = mark(_stated(group.attrs, "success"), f"the attribute success in {path}")
    is_libero = any(name in parent.attrs for parent in above for name in ("macros_image_convention", "bddl_file_name"))
    columns = aligned(_columns(group, path), is_libero, findings)
    return Episode(path, columns, _sentence(group, *above), is_success=success)


def _rate(file: Any, data: Any) -> float | None:
    period, n_steps = (number(_stated(data.attrs, "env_args", "sim_args", name)) for name in ("dt", "decimation"))
    rates = [
        rate(_stated(file.attrs, "fps"), f"the attribute fps in {file.filename}"),
        _stated(data.attrs, "env_args", "env_kwargs", "control_freq"),
    ]
    rates.append(period and n_steps and round(1 / (period * n_steps), 6))  # Isaac Lab's
    return next((fps for fps in map(number, rates) if fps and fps > 0), None)


@dataclass
class _File:
    episodes: dict[int, Episode]
    fps: float | None = None
    is_one_episode: bool = True


def _survey(path: Path, findings: Findings) -> _File:
    with _opened(path) as file:
        _refuse_outside(file, path)
        data: Any = file["data"] if hasattr(file.get("data"), "keys") else file
        demos = [name for name in data if re.fullmatch(r"(demo|traj)_?\d{1,9}", name) and hasattr(data[name], "keys")]
        fps = _rate(file, data)
        if not demos:
            return _File({0: _episode(path, findings, file)}, fps)
        if strays := [name for name in data if name not in (*demos, "mask")]:
            findings.warn(f"{path} has {', '.join(strays[:5])} next to its demo_N groups. Only the groups are read.")
        masks = {
            name: set(np.asarray(file.get(f"mask/{name}", [])).astype(str).tolist()) for name in ("train", "valid")
        }
        if others := [name for name in file.get("mask", []) if name not in masks]:
            findings.note(f"The masks {', '.join(others)} are not used. --dataset.episodes chooses demos by number.")
        episodes = [_episode(path, findings, data[name], data) for name in demos]
        for name, episode in zip(demos, episodes, strict=True):
            episode.is_held_out = name in masks["valid"]
            episode.is_discarded = bool(masks["train"]) and name not in masks["train"] | masks["valid"]
        if len(numbered := dict(zip(map(_number_in, demos), episodes, strict=True))) < len(demos):
            raise UsageError(f"Two groups in {path} have the same number, as demo_1 and demo_01 would. Rename one.")
        return _File(dict(sorted(numbered.items())), fps, is_one_episode=False)


def _number_in(name: str) -> int:
    """The number with which a name ends, or -1."""
    found = re.search(r"(?<!\d)(\d{1,9})$", name)
    return int(found[1]) if found else -1


def open_hdf5(source: Source, names: list[str], findings: Findings) -> Archive:
    source.fetch(names)
    files = {}
    for name in sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(30), name), name)):
        try:
            files[name] = _survey(source.path(name), findings)
        except UsageError:
            raise
        except ValueError as error:
            if len(names) == 1:
                raise UsageError(f"Cannot read {source.path(name)}: {error}. Restore it from a good copy.") from error
            files[name] = _File({0: Episode(source.path(name), damage=str(error))})
    if len(rates := {file.fps for file in files.values() if file.fps}) > 1:
        raise UsageError(
            f"The files in {source.name} declare different rates: {sorted(rates)}. Use only files with the same rate."
        )
    is_file_each = all(file.is_one_episode for file in files.values())
    episodes = _one_per_file(files, findings) if is_file_each else _numbered_consecutively(files, source, findings)
    for episode in episodes.values():
        for column in episode.columns.values():
            if column.kind == "frames" and len(column.shape) == 1:
                swapped = "have red and blue swapped, as in ALOHA and RoboTwin data"
                order = swapped if column.swaps_colours else "be RGB, and not BGR"
                findings.note(f"The encoded images are assumed to {order}. See the contact sheet of `vqtrain check`.")
    return Archive(source.name, episodes, min(rates, default=None))


def _one_per_file(files: dict[str, _File], findings: Findings) -> dict[int, Episode]:
    named = {name: _number_in(Path(name).stem) for name in files if re.fullmatch(r"episode_?\d{1,9}", Path(name).stem)}
    if 2 * len(named) <= len(files) or len(set(named.values())) < len(named):
        if len(files) > 1:
            findings.note(
                "The files are not all named episode_N, so episodes are numbered in the order of their names."
            )
        return {index: file.episodes[0] for index, file in enumerate(files.values())}
    if strays := [name for name in files if name not in named]:
        findings.warn(
            "These files are left out, because they are not named episode_N like the other files: "
            f"{', '.join(strays[:5])}."
        )
    return {named[name]: files[name].episodes[0] for name in sorted(named, key=named.__getitem__)}


def _numbered_consecutively(files: dict[str, _File], source: Source, findings: Findings) -> dict[int, Episode]:
    episodes: dict[int, Episode] = {}
    layouts: dict[frozenset[str], str] = {}
    for name, file in files.items():
        if file.is_one_episode:
            reason = file.episodes[0].damage or "it has no data/demo_N groups"
            findings.warn(f"{source.path(name)} is left out: {reason}.")
            continue
        layouts[frozenset(column for episode in file.episodes.values() for column in episode.columns)] = name
        if offset := max(episodes, default=-1) + 1:
            findings.note(f"The episodes of {name} are numbered from {offset}.")
        episodes |= {offset + index: episode for index, episode in file.episodes.items()}
    # robomimic publishes the same demonstrations several times, with other observations.
    if len(layouts) > 1:
        raise UsageError(
            f"The files in {source.name} have different columns: {', '.join(layouts.values())}. Point --dataset.root "
            "at one of them, or at a list."
        )
    return episodes
