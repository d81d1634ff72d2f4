"""From a folder of bags to a `Recording`."""

import contextlib
import functools
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vqtrain import console
from vqtrain.config.commands import DatasetConfig
from vqtrain.config.features import Features, Size, Topic, Vector
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.frames import memo
from vqtrain.data.frames.frame_file import Decoded, FrameFile, Pixels, check_size
from vqtrain.data.frames.images import holds_depths
from vqtrain.data.readers.bags.finding import Bag
from vqtrain.data.readers.bags.overview import Overview
from vqtrain.data.readers.bags.resampling import Resampled, choose_rate, resample
from vqtrain.data.readers.bags.roles import Roles, choose_roles, fields_asked, is_next_state, with_wrenches
from vqtrain.data.readers.bags.scanning import Scan, bag_messages, scan
from vqtrain.data.readers.numbers import as_vectors
from vqtrain.data.readers.selection import EpisodeChoice, is_named_depth
from vqtrain.data.recording import Marks, Recording, Role
from vqtrain.errors import first_line
from vqtrain.runtime.ros import messages

_REINDEX = "If its recording was cut off, repair it with `ros2 bag reindex`, `mcap recover` or `rosbag reindex`."


@dataclass
class BagFrames(FrameFile):
    bag: Bag
    source: Topic

    def content(self, episode: int) -> str:
        return f"{self.digest} {self.frames[episode].tolist()}"

    def read(self, wanted: NDArray[np.int64], n_threads: int, size: Size | None = None) -> Decoded:
        numbers = set(wanted.tolist())
        with contextlib.suppress(ValueError):
            for number, (*_, decode) in enumerate(bag_messages(self.bag, [self.source.topic])):
                if number in numbers:
                    yield number, functools.partial(self._pixels, decode)

    def _pixels(self, decode: Any) -> Pixels:
        try:
            image = messages.image_of(decode(), self.source.type)
        except Exception as error:  # A damaged message fails anywhere in the library.
            raise ValueError(first_line(error)) from error
        return (image >> 8).astype(np.uint8) if image.dtype == np.uint16 and not self.is_depth else image


def _frames(bag: Bag, source: Topic, episode: int, numbers: NDArray[Any]) -> BagFrames:
    digest = f"{source.topic} {memo.digest(bag.files)}"
    is_depth = is_named_depth(source.topic) or source.topic.endswith("Depth")
    file = BagFrames(bag.path, (0, 0), digest, {episode: numbers.astype(np.int64)}, bag, source, is_depth=is_depth)
    first = file.first_frame()
    return replace(file, size=check_size(*first.shape[:2]), is_depth=is_depth and holds_depths(first))


def _scan_all(bags: dict[int, Bag], fields: dict[str, list[str]], findings: Findings) -> dict[int, Scan]:
    scans = {}
    with console.progress("Reading bags", len(bags)) as show:
        for n_done, (episode, bag) in enumerate(bags.items(), 1):
            found = scan(bag, fields)
            if not found.topics:
                reason = found.damage or "it has no messages"
                findings.problem(f"{bag.path} (episode {episode}) cannot be read: {reason}. {_REINDEX}", [episode])
            else:
                scans[episode] = found
                if found.damage:
                    text = f"{bag.path} (episode {episode}) is cut off: {found.damage}. The part before that is used."
                    findings.warn(text, [episode])
            show(n_done)
    return scans


def _vector(key: str, source: Topic) -> Vector:
    return Vector.unnamed(key, len(source.names)) if source.type == messages.ARRAY else Vector(key, source.names)


def _add(recording: Recording, episode: int, bag: Bag, roles: Roles, resampled: Resampled) -> None:
    columns = resampled.columns
    numbers = {key: as_vectors(columns[key], source.topic) for key, source in (roles.states | roles.actions).items()}
    files = {key: _frames(bag, source, episode, columns[key][:, 0]) for key, source in roles.cameras.items()}
    recording.episodes[episode] = numbers
    for key, file in files.items():
        recording.cameras[key].append(file)
    length = len(resampled.seconds)
    follows_a_gap = np.diff(resampled.seconds, prepend=0) > 1.5 / recording.fps
    recording.marks[episode] = Marks(np.full(length, Role.DEMONSTRATION, np.int8), follows_a_gap)
    recording.sentences[episode] = [""] * length


def read_bags(
    name: str,
    bags: list[Bag],
    config: DatasetConfig,
    choice: EpisodeChoice,
    policy: Features | None,
    findings: Findings,
) -> Recording | None:
    chosen = {choice.offset + index: bag for index, bag in enumerate(bags) if index in choice and choice.wants([""])}
    if not (scans := _scan_all(chosen, fields_asked(config, policy), findings)):
        return None
    overview = Overview(name, list(scans.values()), config.exclude_joints, findings)
    roles = Roles({}, {}, {}, {})
    try:
        roles = choose_roles(overview, config, policy)
    finally:  # The list helps most when the choice is refused.
        overview.report(roles.states | roles.actions | roles.cameras)
    fps = config.fps or (policy and policy.fps) or choose_rate(roles)
    findings.note(f"The topics are resampled to {fps:g} timesteps per second. --dataset.fps sets another rate.")
    if any(map(is_next_state, roles.actions.values())):
        findings.note("The action is the next state, as in kinesthetic teaching, where the arm gets no commands.")

    states, actions = ([_vector(*pair) for pair in group.items()] for group in (roles.states, roles.actions))
    recording = Recording(name, fps, states, actions, {key: [] for key in roles.cameras}, {}, {})
    recording.topics = roles.states | roles.actions | roles.cameras
    recording.keys_with_forces = with_wrenches(overview, roles)
    findings.cameras = [source.topic for source in roles.cameras.values()]
    remarks = defaultdict(list)
    for episode, found in scans.items():
        try:
            resampled = resample(found, roles, fps)
            _add(recording, episode, chosen[episode], roles, resampled)
        except ValueError as error:
            findings.problem(f"{chosen[episode].path} (episode {episode}): {first_line(error)}.", [episode])
            continue
        for remark in resampled.remarks:
            remarks[remark].append(episode)
    for remark, episodes in remarks.items():
        findings.warn(f"In {name_episodes(episodes)}, {remark}.", episodes)
    return recording if recording.episodes else None
