"""From the flags that name datasets to one `Dataset`."""

import dataclasses
import itertools
from collections import Counter
from dataclasses import dataclass

import numpy as np

from vqtrain import console
from vqtrain.config.commands import DatasetConfig
from vqtrain.config.features import Camera, Features, Size, Vector
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.cache import FrameCache, count_cores
from vqtrain.data.cameras import CameraFinder
from vqtrain.data.clips import Clip
from vqtrain.data.dataset import Dataset
from vqtrain.data.episodes import Episode
from vqtrain.data.findings import Findings, brief
from vqtrain.data.metadata import read_metadata
from vqtrain.data.selection import EpisodeChoice, MissingFeature
from vqtrain.data.source import Source, open_sources
from vqtrain.data.tables import TableReader
from vqtrain.data.timing import frame_rate, warn_of_gaps
from vqtrain.errors import UsageError


@dataclass
class Request:
    dataset: DatasetConfig
    policy: PolicyConfig
    rename_map: dict[str, str]
    n_workers: int | None = None
    # A trained policy's features, which the data must then supply.
    required: Features | None = None

    @property
    def threads(self) -> int:
        return count_cores() if self.n_workers is None else max(1, self.n_workers)


@dataclass
class _Part:
    """One dataset, under its own feature names."""

    name: str
    fps: float
    states: list[Vector]
    actions: list[Vector]
    clips: dict[str, list[Clip]]
    episodes: dict[int, Episode]


def load_dataset(request: Request) -> Dataset:
    """The data with its frames, or an error that lists its problems."""
    findings = Findings()
    dataset = survey_dataset(request, findings)
    findings.raise_problems()
    for note in findings.notes:
        console.say(f"Note: {note}")
    _warn(findings)
    dataset.open_frames(request.threads, findings)
    findings.raise_problems()
    _warn(findings)
    return dataset


def _warn(findings: Findings) -> None:
    while findings.warnings:
        console.warn(findings.warnings.pop(0))


def survey_dataset(request: Request, findings: Findings) -> Dataset:
    """The sound episodes, not yet decoded; the rest goes in `findings`. Raises where nothing is left to go on with."""
    findings.already_excluded = request.dataset.exclude_episodes
    parts, known = [], set[int]()
    for source in open_sources(request.dataset):
        choice = EpisodeChoice(request.dataset, offset=max(known, default=-1) + 1)
        tables = TableReader(source, read_metadata(source, findings), choice, findings)
        if part := _read_part(source, tables, request):
            parts.append(part)
        known |= {choice.offset + episode for episode in tables.lengths}
        if choice.offset:
            findings.note(f"The episodes of {source.name} are numbered from {choice.offset} in flags.")
    for flag in ("episodes", "exclude_episodes"):
        if known and (unknown := set(getattr(request.dataset, flag) or []) - known):
            findings.problem(f"--dataset.{flag} names {brief(unknown)}, but the data has {min(known)} to {max(known)}.")
    _check_agreement(parts, findings)
    clips = {key: [clip for part in parts for clip in part.clips[key]] for key in (parts[0].clips if parts else [])}
    sizes = {key: _usual_size(key, clips[key], findings) for key in clips if clips[key]}
    episodes = {n: e for part in parts for n, e in part.episodes.items() if n not in findings.bad_episodes}
    if not episodes:
        findings.is_any_episode_sound = False
        findings.raise_problems()
        raise UsageError("There is no episode to use: the dataset is empty, or the flags exclude all of it.")
    return _assemble(parts, episodes, clips, sizes, request, findings)


def _read_part(source: Source, tables: TableReader, request: Request) -> _Part | None:
    findings, metadata = tables.findings, tables.metadata
    config = _with_required_keys(request)

    def vector(key: str) -> Vector:
        width = next(iter(tables.episodes.values())).vectors[key].shape[1]
        names = metadata.names(key, width)
        return Vector(key, names) if names else Vector.unnamed(key, width)

    try:
        tables.read(config)
        if not tables.episodes:
            return None
        fps = frame_rate(tables)
        warn_of_gaps(tables)
        finder = CameraFinder(tables, fps, request.threads)
        cameras = finder.choose(config.camera_keys)
    except MissingFeature as error:
        if request.required:
            raise UsageError(f"{error}\n{_needs(request.required)}") from error
        raise
    if not (cameras or tables.columns.states or findings.problems):
        raise UsageError(
            f"{source.name} would give the policy no input. Set --dataset.state_keys or --dataset.camera_keys."
        )
    return _Part(
        source.name,
        fps,
        [vector(key) for key in tables.columns.states],
        [vector(key) for key in tables.columns.actions],
        finder.find(cameras),
        {tables.choice.offset + index: episode for index, episode in tables.episodes.items()},
    )


def _needs(features: Features) -> str:
    return f"The policy needs {_describe(features)}. Map the dataset's names to those with --rename_map='{{OLD: NEW}}'."


def _describe(features: Features | Dataset) -> str:
    if isinstance(features, Features):
        vectors = features.states + features.actions
    else:
        vectors = features.state_vectors + features.action_vectors
    cameras = [f"{camera.key} ({camera.recorded[0]}x{camera.recorded[1]})" for camera in features.cameras]
    return ", ".join([f"{vector.key} ({vector.width})" for vector in vectors] + cameras)


def _with_required_keys(request: Request) -> DatasetConfig:
    config, required = request.dataset, request.required
    if not required:
        return config
    own_name = {new: old for old, new in request.rename_map.items()}

    def keys(given: list[str] | None, features: list[Vector] | list[Camera]) -> list[str]:
        needed = [own_name.get(feature.key, feature.key) for feature in features]
        return needed if given is None or set(given) == set(needed) else given

    return dataclasses.replace(
        config,
        state_keys=keys(config.state_keys, required.states),
        action_keys=keys(config.action_keys, required.actions),
        camera_keys=keys(config.camera_keys, required.cameras),
    )


def _check_agreement(parts: list[_Part], findings: Findings) -> None:
    def traits(part: _Part) -> dict[str, object]:
        vectors = part.states + part.actions
        return {"fps": part.fps, "cameras": sorted(part.clips), "columns": {v.key: v.width for v in vectors}} | {
            f"the joint names of {vector.key}": vector.names for vector in vectors if vector.is_named
        }

    for first, second in itertools.combinations(parts, 2):
        for name, value in traits(first).items():
            if (other := traits(second).get(name, value)) != value:
                findings.raise_problems()
                raise UsageError(
                    f"The datasets disagree in {name}: {first.name} has {value}, and {second.name} has {other}. "
                    "Train on them apart, or choose what they share with the --dataset.*_keys flags."
                )


def _same_shape(first: Size, second: Size) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) < 0.02


def _usual_size(key: str, clips: list[Clip], findings: Findings) -> Size:
    usual = Counter(clip.size for clip in clips for _ in clip.frames).most_common(1)[0][0]
    for clip in clips:
        if not _same_shape(clip.size, usual):
            findings.problem(
                f"{clip.path} ({brief(clip.frames)}): {key} is {clip.size[0]}x{clip.size[1]} here, and "
                f"{usual[0]}x{usual[1]} elsewhere.",
                clip.frames,
            )
    return usual


def _assemble(
    parts: list[_Part],
    episodes: dict[int, Episode],
    clips: dict[str, list[Clip]],
    sizes: dict[str, Size],
    request: Request,
    findings: Findings,
) -> Dataset:
    first, rename = parts[0], request.rename_map
    used = [vector.key for vector in first.states + first.actions] + list(clips)
    if unknown := [key for key in rename if key not in used]:
        raise UsageError(f"--rename_map has {', '.join(unknown)}, but the features are: {', '.join(used)}.")

    def renamed(vectors: list[Vector]) -> list[Vector]:
        keys = [rename.get(vector.key, vector.key) for vector in vectors]
        return [
            Vector(k, v.names) if v.is_named else Vector.unnamed(k, v.width) for k, v in zip(keys, vectors, strict=True)
        ]

    def joined(vectors: list[Vector]) -> np.ndarray:
        columns = [np.concatenate([episode.vectors[vector.key] for episode in episodes.values()]) for vector in vectors]
        return np.concatenate([np.zeros((ends[-1], 0), np.float32), *columns], axis=1)

    ends = np.cumsum([len(episode) for episode in episodes.values()]).tolist()
    rows = {n: range(end - len(episode), end) for (n, episode), end in zip(episodes.items(), ends, strict=True)}
    cameras = [Camera.plan(rename.get(key, key), size, request.policy) for key, size in sizes.items()]
    dataset = Dataset(
        name=" + ".join(part.name for part in parts),
        fps=first.fps,
        state_vectors=renamed(first.states),
        action_vectors=renamed(first.actions),
        cameras=cameras,
        episodes=rows,
        sources=[[episode for episode in part.episodes if episode in rows] for part in parts],
        state=joined(first.states),
        actions=joined(first.actions),
    )
    if request.required:
        _check_fit(dataset, request.required, findings)
    for camera in dataset.cameras:
        if camera.visible_share < 0.5:
            findings.warn(
                f"The crop of {camera.cropped[0]}x{camera.cropped[1]} keeps only {camera.visible_share:.0%} of "
                f"{camera.key}'s frame. To see the whole scene, pass --policy.crop_shape=auto."
            )
    for clip in itertools.chain(*clips.values()):
        clip.frames = {episode: frames for episode, frames in clip.frames.items() if episode in rows}
    dataset.caches = [FrameCache(camera, clips[key], rows) for key, camera in zip(sizes, dataset.cameras, strict=True)]
    return dataset


def _check_fit(dataset: Dataset, required: Features, findings: Findings) -> None:
    ours, theirs = dataset.state_vectors + dataset.action_vectors, required.states + required.actions
    if (
        [(vector.key, vector.width) for vector in ours] != [(vector.key, vector.width) for vector in theirs]
        or [camera.key for camera in dataset.cameras] != [camera.key for camera in required.cameras]
        or not all(_same_shape(a.recorded, b.recorded) for a, b in zip(dataset.cameras, required.cameras, strict=True))
    ):
        findings.raise_problems()
        raise UsageError(f"The data does not fit the policy. The data has {_describe(dataset)}.\n{_needs(required)}")
    for found, needed in zip(ours, theirs, strict=True):
        if found.is_named and needed.is_named and found.names != needed.names:
            findings.warn(f"{found.key} is {found.names} here, but the policy was trained on {needed.names}.")
    if required.fps and required.fps != dataset.fps:
        findings.warn(f"The data has {dataset.fps:g} fps, but the policy was trained at {required.fps:g}.")
    pairs = zip(required.cameras, dataset.cameras, strict=True)
    dataset.cameras = [dataclasses.replace(needed, recorded=found.recorded) for needed, found in pairs]
