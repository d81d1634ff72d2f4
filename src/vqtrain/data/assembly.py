"""Reading each named dataset as a `Recording`, and joining them into one `Dataset`."""

import dataclasses
import difflib
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from vqtrain import console, shell
from vqtrain.config.commands import DatasetConfig
from vqtrain.config.features import DEFAULT_INPUT_SIZE, Camera, Features, InputSize, Size, Vector
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.action_space.space import find_representation, find_space
from vqtrain.data.conforming import check_terms, conform
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.forces import with_forces_zeroed
from vqtrain.data.frames.decoding import count_cores
from vqtrain.data.frames.depth import depth_range
from vqtrain.data.frames.frame_file import FrameFile
from vqtrain.data.frames.store import FrameStore
from vqtrain.data.frames.thinning import frame_stride
from vqtrain.data.readers.formats import read_each
from vqtrain.data.readers.selection import MissingFeature
from vqtrain.data.recording import Columns, Recording, Role
from vqtrain.data.scenery import with_mounts
from vqtrain.data.tasks import check_choice, check_tasks, number_tasks
from vqtrain.data.unusual.ranking import find_unusual
from vqtrain.data.values import with_jumps_marked, with_uncommanded_filled, with_values_checked
from vqtrain.errors import UsageError
from vqtrain.runtime.ros.messages import meaning_of


@dataclass
class Request:
    dataset: DatasetConfig
    policy: PolicyConfig
    rename_map: dict[str, str]
    n_workers: int | None = None
    # A trained policy's features, which the data must then supply.
    required: Features | None = None
    handed: Any = None  # a datasets.Dataset, in place of what `dataset` names
    thins_images: bool = False  # whether a subset of a long recording's images is enough
    finds_unusual: bool = True
    input_size: InputSize = DEFAULT_INPUT_SIZE

    @property
    def threads(self) -> int:
        return count_cores() if self.n_workers is None else max(1, self.n_workers)


def load_dataset(request: Request) -> Dataset:
    """The data with its images, or an error that lists its problems."""
    return with_images(survey_dataset(request, Findings()), request)


def with_images(dataset: Dataset, request: Request) -> Dataset:
    """Print what `survey_dataset` found, then decode the images."""
    findings = dataset.findings
    findings.raise_problems()
    for note in findings.notes:
        console.say(f"Note: {console.one_line(note)}")
    n_printed = len(findings.warnings)
    for warning in findings.warnings:  # Now, since decoding may take a while.
        console.warn(warning)
    dataset.frames.open(request.threads, findings)
    findings.raise_problems()
    dataset = with_images_inspected(dataset, request, findings)
    for warning in findings.warnings[n_printed:]:
        console.warn(warning)
    return dataset


def with_images_inspected(dataset: Dataset, request: Request, findings: Findings) -> Dataset:
    """The checks that need the decoded images. The result has each camera's mount."""
    dataset = dataclasses.replace(dataset, cameras=with_mounts(dataset, request.policy.fixed_cameras))
    if request.finds_unusual:
        find_unusual(dataset, findings)
    return dataset


def survey_dataset(request: Request, findings: Findings) -> Dataset:
    """The usable episodes, not yet decoded. Problems go in `findings`. Raises if it cannot continue."""
    findings.already_excluded = request.dataset.exclude_episodes
    config = with_required_keys(request)
    recordings = []
    known = set[int]()
    sentences = set[str]()
    try:
        for recording, numbers, seen in read_each(config, request.handed, request.threads, findings, request.required):
            if recording:
                recordings.append(recording)
            known |= numbers
            sentences |= seen
    except MissingFeature as error:
        raise UsageError(
            f"{error}\n{_needs(request)} {_renaming(request, error)}" if request.required else str(error)
        ) from error
    # An episode in a table that cannot be read has no number here, but the user may still exclude it.
    for flag in ("episodes",) if findings.has_lost_episodes else ("episodes", "exclude_episodes"):
        if known and (unknown := set(getattr(request.dataset, flag) or []) - known):
            findings.problem(
                f"--dataset.{flag} names {name_episodes(unknown)}, but the data has {min(known)} to {max(known)}."
            )
    check_choice((config.tasks or []) if sentences else [], sentences)
    name_in_data = {new: old for old, new in request.rename_map.items()}
    wanted = {}
    if request.required:
        required_vectors = request.required.states + request.required.actions
        wanted = {name_in_data.get(v.key, v.key): v for v in required_vectors if v.is_named}
    for recording in recordings:
        conform(recording, wanted, findings)
        wanted = {vector.key: vector for vector in recording.states + recording.actions if vector.is_named} | wanted
    _check_agreement(recordings, findings)
    frame_files = {
        key: [frame_file for recording in recordings for frame_file in recording.cameras[key]]
        for key in (recordings[0].cameras if recordings else [])
    }
    sizes = {key: _usual_size(key, frame_files[key], findings) for key in frame_files if frame_files[key]}
    episodes = {
        n: e for recording in recordings for n, e in recording.episodes.items() if n not in findings.bad_episodes
    }
    if not episodes:
        findings.is_any_episode_usable = False
        findings.raise_problems()
        raise UsageError("There is no episode to use: the dataset is empty, or the flags exclude all of it.")
    dataset = _joined(recordings, episodes, sizes, request, findings)
    dataset = _with_frame_store(dataset, [frame_files[key] for key in sizes], request, findings).identified()
    dataset = _interpreted(dataset, request, findings)
    if request.policy.use_tasks:
        check_tasks(dataset, findings)
    return dataset.with_goals(request.policy.goal_keys)


def _interpreted(dataset: Dataset, request: Request, findings: Findings) -> Dataset:
    """Find what the columns mean. Rotations come first, since a wrap looks like a glitch or a gap."""
    if not dataset.is_imitated.any():
        raise UsageError(
            f"Every timestep of {dataset.name} is marked as failed, discarded or driven by a policy. Add "
            "demonstrations or corrections, or pass --dataset.keep_all_rows=true to train on these timesteps anyway."
        )
    policy = request.required
    config = dataclasses.replace(
        request.policy, action_kinds=_velocities_by_topic(dataset) | request.policy.action_kinds
    )
    if request.dataset.mend_wild_values:
        dataset = with_uncommanded_filled(dataset, findings)
    space = find_representation(dataset, dict(config.action_kinds), policy)
    dataset = dataclasses.replace(
        dataset, space=space, state=space.encode_state(dataset.state), actions=space.encode(dataset.actions)
    )
    dataset = with_values_checked(dataset, request.dataset.mend_wild_values, findings)
    if not (request.dataset.keep_all_rows or any(rotation.is_endless for rotation in space.state_rotations)):
        dataset = with_jumps_marked(dataset)
    if policy:
        check_terms(dataset, policy)
    dataset = dataclasses.replace(dataset, space=find_space(dataset, config, policy, findings))
    return with_forces_zeroed(dataset, policy)


def _velocities_by_topic(dataset: Dataset) -> dict[str, Any]:
    """A ROS message that says it is a velocity is trusted, because holding it would keep the robot moving."""
    topics = dataset.topics
    return {
        vector.key: "velocity"
        for vector in dataset.action_vectors
        if (topic := topics.get(vector.key)) and meaning_of(topic.topic, topic.type, topic.field) == "velocity"
    }


def _needs(request: Request) -> str:
    assert request.required
    return f"The policy needs {_describe(request.required.without_goals)}."


def _renaming(request: Request, missing: MissingFeature) -> str:
    """Advice with a flag to paste, if the data has an unused feature that could be renamed."""
    assert request.required
    needed = [*request.required.input_keys, *(vector.key for vector in request.required.actions)]
    spare = [key for key in missing.known if key not in needed and key not in request.rename_map]
    if missing.key not in needed or not spare:
        return "Record that too. To train without it, pass --policy.strict=false, which loads the parts that fit."
    closest = max(spare, key=lambda key: difflib.SequenceMatcher(None, key, missing.key).ratio())
    flag = "--rename_map=" + shell.quoted(shell.mapping(request.rename_map | {closest: missing.key}))
    return (
        f"For another robot, pass --policy.strict=false. If {closest} is the same as the policy's {missing.key}, pass "
        f"{flag}"
    )


def _describe(features: Features | Dataset) -> str:
    if isinstance(features, Features):
        vectors = features.states + features.actions
    else:
        vectors = features.state_vectors + features.action_vectors
    cameras = [f"{camera.key} ({camera.recorded[0]}x{camera.recorded[1]})" for camera in features.cameras]
    return ", ".join([f"{vector.key} ({vector.width})" for vector in vectors] + cameras)


def with_required_keys(request: Request) -> DatasetConfig:
    config = request.dataset
    required = request.required and request.required.without_goals
    if not required:
        return config
    name_in_data = {new: old for old, new in request.rename_map.items()}

    def keys(given: list[str] | None, features: list[Vector] | list[Camera]) -> list[str]:
        needed = [name_in_data.get(feature.key, feature.key) for feature in features]
        return needed if given is None or set(given) == set(needed) else given

    return dataclasses.replace(
        config,
        state_keys=keys(config.state_keys, required.states),
        action_keys=keys(config.action_keys, required.actions),
        camera_keys=keys(config.camera_keys, required.cameras),
    )


def _check_agreement(recordings: list[Recording], findings: Findings) -> None:
    def traits(recording: Recording) -> dict[str, object]:
        vectors = recording.states + recording.actions
        return {
            "fps": recording.fps,
            "cameras": sorted(recording.cameras),
            "columns": {v.key: v.width for v in vectors},
        }

    for first, second in itertools.combinations(recordings, 2):
        for name, value in traits(first).items():
            if (other := traits(second).get(name, value)) != value:
                findings.raise_problems()
                raise UsageError(
                    f"The datasets disagree in {name}: {first.name} has {value}, and {second.name} has {other}. Train "
                    "on them separately, or choose the features that they share with the --dataset.*_keys flags."
                )


def _same_shape(first: Size, second: Size) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) < 0.02


def _usual_size(key: str, frame_files: list[FrameFile], findings: Findings) -> Size:
    usual = Counter(frame_file.size for frame_file in frame_files for _ in frame_file.frames).most_common(1)[0][0]
    for frame_file in frame_files:
        if not _same_shape(frame_file.size, usual):
            findings.problem(
                f"{frame_file.path} ({name_episodes(frame_file.frames)}): {key} is "
                f"{frame_file.size[0]}x{frame_file.size[1]} here, and {usual[0]}x{usual[1]} elsewhere.",
                frame_file.frames,
            )
    return usual


def _joined(
    recordings: list[Recording],
    episodes: dict[int, Columns],
    sizes: dict[str, Size],
    request: Request,
    findings: Findings,
) -> Dataset:
    first = recordings[0]
    rename = request.rename_map
    used = [vector.key for vector in first.states + first.actions] + list(first.cameras)
    if unknown := [key for key in rename if key not in used]:
        raise UsageError(f"--rename_map has {', '.join(unknown)}, but the features are: {', '.join(used)}.")

    def renamed(vectors: list[Vector]) -> list[Vector]:
        keys = [rename.get(vector.key, vector.key) for vector in vectors]
        return [
            Vector(k, v.names) if v.is_named else Vector.unnamed(k, v.width) for k, v in zip(keys, vectors, strict=True)
        ]

    def table(vectors: list[Vector]) -> np.ndarray:
        columns = [np.concatenate([episode[vector.key] for episode in episodes.values()]) for vector in vectors]
        return np.concatenate([np.zeros((ends[-1], 0), np.float32), *columns], axis=1)

    lengths = {number: len(columns[first.actions[0].key]) for number, columns in episodes.items()}
    ends = np.cumsum(list(lengths.values())).tolist()
    spans = {n: range(end - length, end) for (n, length), end in zip(lengths.items(), ends, strict=True)}
    cameras = [
        Camera.sized_for(rename.get(key, key), size, request.policy, request.input_size) for key, size in sizes.items()
    ]
    sentences = []
    for recording in recordings:
        for number, episode_sentences in recording.sentences.items():
            if number in spans:
                sentences += episode_sentences
    tasks, task_numbers = number_tasks(sentences, request.required.tasks if request.required else [])
    marks = [recording.marks[n] for recording in recordings for n in recording.episodes if n in spans]
    roles = np.concatenate([mark.roles for mark in marks])
    is_first = np.concatenate([mark.follows_a_gap for mark in marks])
    if request.dataset.keep_all_rows:
        roles[:] = Role.DEMONSTRATION
        is_first[:] = False
    is_first[1:] |= roles[1:] != roles[:-1]
    is_first[[span.start for span in spans.values()]] = True
    return Dataset(
        name=" + ".join(recording.name for recording in recordings),
        fps=first.fps,
        state_vectors=renamed(first.states),
        action_vectors=renamed(first.actions),
        cameras=cameras,
        episodes=spans,
        sources=[[episode for episode in recording.episodes if episode in spans] for recording in recordings],
        state=table(first.states),
        actions=table(first.actions),
        tasks=tasks,
        task_numbers=task_numbers,
        roles=roles,
        is_first=is_first,
        findings=findings,
        frames=FrameStore([], [], spans),
        topics={rename.get(key, key): topic for key, topic in first.topics.items()},
        keys_with_forces=first.keys_with_forces,
        own_held_out=[episode for recording in recordings for episode in recording.held_out if episode in spans],
    )


def _with_frame_store(
    dataset: Dataset, frame_files: list[list[FrameFile]], request: Request, findings: Findings
) -> Dataset:
    """`frame_files` are those of each camera. A trained policy's cameras keep its sizes."""
    for frame_file in itertools.chain(*frame_files):
        frame_file.frames = {n: frames for n, frames in frame_file.frames.items() if n in dataset.episodes}
    if request.required:
        cameras = _cameras_of_the_policy(dataset, request, findings)
    else:
        cameras = [_with_range(camera, files) for camera, files in zip(dataset.cameras, frame_files, strict=True)]
    for camera in cameras:
        if camera.visible_share < 0.5:
            findings.warn(
                f"The crop of {camera.cropped[0]}x{camera.cropped[1]} keeps only {camera.visible_share:.0%} of "
                f"{camera.key}'s image. To see the whole scene, pass --policy.crop_shape=auto."
            )
    lengths = list(map(len, dataset.episodes.values()))
    stride = frame_stride(dataset.fps, lengths) if request.thins_images and dataset.cameras else 1
    return dataclasses.replace(
        dataset, cameras=cameras, frames=FrameStore(cameras, frame_files, dataset.episodes, stride)
    )


def _with_range(camera: Camera, frame_files: list[FrameFile]) -> Camera:
    depth_files = [frame_file for frame_file in frame_files if frame_file.is_depth and frame_file.frames]
    return dataclasses.replace(camera, depth_range=depth_range(depth_files)) if depth_files else camera


def _cameras_of_the_policy(dataset: Dataset, request: Request, findings: Findings) -> list[Camera]:
    """Raises if the data does not have the policy's features."""
    assert request.required
    required = request.required.without_goals
    ours = dataset.state_vectors + dataset.action_vectors
    theirs = required.states + required.actions
    if (
        [(vector.key, vector.width) for vector in ours] != [(vector.key, vector.width) for vector in theirs]
        or [camera.key for camera in dataset.cameras] != [camera.key for camera in required.cameras]
        or not all(_same_shape(a.recorded, b.recorded) for a, b in zip(dataset.cameras, required.cameras, strict=True))
    ):
        findings.raise_problems()
        raise UsageError(
            f"The data does not fit the policy. The data has {_describe(dataset)}.\n{_needs(request)} "
            "For another robot or other cameras, pass --policy.strict=false, which loads the parts that fit."
        )
    pairs = zip(required.cameras, dataset.cameras, strict=True)
    return [dataclasses.replace(needed, recorded=found.recorded) for needed, found in pairs]
