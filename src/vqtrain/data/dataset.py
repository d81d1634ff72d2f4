"""Episodes as arrays, and samples as an indexed gather from them."""

import functools
import hashlib
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh32_hexdigest

from vqtrain.config.features import Camera, Topic, Vector
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.findings import Findings
from vqtrain.data.frames.store import FrameStore
from vqtrain.data.recording import Role
from vqtrain.data.timeline import Timeline
from vqtrain.errors import UsageError
from vqtrain.observation import Observation
from vqtrain.runtime.action_space import ActionSpace
from vqtrain.runtime.inputs import GOAL


class Windows(NamedTuple):
    observation: Observation
    actions: Tensor  # (B, L, A)
    is_padding: Tensor  # (B, L)


class Identity(NamedTuple):
    """Of the data as it was recorded, wherever it is stored."""

    fingerprint: str
    digests: dict[int, str]  # by episode


@dataclass(frozen=True)
class Dataset:
    """Each stage of reading it returns a new one: see `assembly.survey_dataset`."""

    name: str
    fps: float
    state_vectors: list[Vector]
    action_vectors: list[Vector]
    cameras: list[Camera]
    episodes: dict[int, range]  # each episode's timesteps
    sources: list[list[int]]  # the episodes of each dataset that was joined
    state: NDArray[np.float32]  # (timesteps, S)
    actions: NDArray[np.float32]  # (timesteps, A)
    tasks: list[str]
    task_numbers: NDArray[np.int64]  # (timesteps,): 0 for none, else the index in `tasks`, counted from 1
    roles: NDArray[np.int8]  # (timesteps,): each a `Role`
    # (timesteps,): whether each begins a stretch: a run of timesteps with no gap, takeover or episode end in it.
    is_first: NDArray[np.bool_]
    findings: Findings  # what was found while reading it
    frames: FrameStore
    recorded_identity: Identity | None = None
    own_held_out: list[int] = field(default_factory=list)  # the dataset's own validation episodes
    space: ActionSpace = field(default_factory=ActionSpace)  # `state` and `actions` are encoded by it
    goal_keys: list[str] = field(default_factory=list)  # those of the states and cameras that are goals
    topics: dict[str, Topic] = field(default_factory=dict)  # by key, for ROS bags
    keys_with_forces: list[str] = field(default_factory=list)  # see `Recording`
    # For a dataset that was cut from another: that dataset, and each timestep's index in it.
    cut_from: tuple["Dataset", NDArray[np.int64]] | None = None

    @property
    def as_recorded(self) -> "Dataset":
        return self.cut_from[0] if self.cut_from else self

    @property
    def is_imitated(self) -> NDArray[np.bool_]:
        return self.roles <= Role.CORRECTION

    def keeping(self, is_kept: NDArray[np.bool_]) -> "Dataset":
        """Only these timesteps, and the episodes that have any. A stretch that is kept must keep its first one."""
        kept = np.flatnonzero(is_kept)
        edges = np.searchsorted(kept, self._edges).tolist()
        return replace(
            self,
            episodes={
                e: timesteps
                for e, timesteps in zip(self.episodes, map(range, edges, edges[1:]), strict=False)
                if timesteps
            },
            **{name: getattr(self, name)[kept] for name in ("state", "actions", "task_numbers", "roles", "is_first")},
            cut_from=(self.as_recorded, self.cut_from[1][kept] if self.cut_from else kept),
        )

    @functools.cached_property
    def _stretch_edges(self) -> NDArray[np.int64]:
        return np.flatnonzero(np.append(self.is_first, True))

    def stretch_indices(self, timesteps: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.asarray(np.cumsum(self.is_first)[timesteps] - 1)

    def stretch_bounds(self, timesteps: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The first and the last timestep of each timestep's stretch."""
        places = np.searchsorted(self._stretch_edges, timesteps, side="right")
        return self._stretch_edges[places - 1], self._stretch_edges[places] - 1

    def stretches(self, episode: int) -> list[range]:
        timesteps = self.episodes[episode]
        edges = [
            *(timesteps.start + np.flatnonzero(self.is_first[timesteps.start : timesteps.stop])).tolist(),
            timesteps.stop,
        ]
        return list(map(range, edges, edges[1:]))

    @functools.cached_property
    def timeline(self) -> Timeline:
        recorded, kept = self.cut_from or (self, np.arange(len(self.actions)))
        timesteps = np.union1d(kept, np.flatnonzero(recorded.roles == Role.POLICY))
        keys = np.stack([recorded.episode_indices(timesteps), recorded.task_numbers[timesteps]])
        starts = np.flatnonzero(np.diff(keys, prepend=-1).any(axis=0))
        places = np.searchsorted(timesteps, kept)
        return Timeline(
            recorded.state[timesteps], places, places - starts[np.searchsorted(starts, places, "right") - 1]
        )

    def is_whole(self, episode: int) -> bool:
        """Whether a person demonstrated the task from start to end, unlike in a correction."""
        recorded = self.as_recorded
        return bool((recorded.roles[recorded.episodes[episode]] == Role.DEMONSTRATION).mean() > 0.9)

    @property
    def digests(self) -> dict[int, str]:
        assert self.recorded_identity
        return self.recorded_identity.digests

    @functools.cached_property
    def _edges(self) -> NDArray[np.int64]:
        return np.array([timesteps.start for timesteps in self.episodes.values()] + [len(self.actions)])

    @property
    def fingerprint(self) -> str:
        assert self.recorded_identity
        return self.recorded_identity.fingerprint

    def identified(self) -> "Dataset":
        """With an identity that the later stages, which repair and encode values, do not change."""
        digest = hashlib.sha256(self.frames.digest.encode())
        for array in (self._edges, self.state, self.actions):
            digest.update(np.ascontiguousarray(array).ravel().data)
        by_episode = {e: xxh32_hexdigest(self.actions[timesteps].tobytes()) for e, timesteps in self.episodes.items()}
        return replace(self, recorded_identity=Identity(digest.hexdigest()[:16], by_episode))

    @functools.cached_property
    def episodes_by_task(self) -> dict[int, list[int]]:
        """By task number. An episode with several tasks counts for its longest one."""
        groups: dict[int, list[int]] = {}
        for episode, timesteps in self.episodes.items():
            groups.setdefault(int(np.bincount(self.task_numbers[timesteps]).argmax()), []).append(episode)
        return dict(sorted(groups.items()))

    def with_goals(self, keys: list[str]) -> "Dataset":
        """With a state or a camera `goal.KEY` for each key. It always holds the episode's last value."""
        vectors = {v.key: v for v in self.state_vectors}
        cameras = {camera.key: camera for camera in self.cameras}
        if unknown := [key for key in keys if key not in vectors and key not in cameras]:
            raise UsageError(
                f"--policy.goal_keys names {unknown[0]}, which is not among the states and cameras in use: "
                f"{', '.join([*vectors, *cameras])}."
            )
        owners = np.repeat(list(vectors), [vector.width for vector in vectors.values()])
        last = self.state[self._last_timesteps(np.arange(len(self.state)))] if keys else self.state
        state_vectors = list(self.state_vectors)
        rotations = list(self.space.state_rotations)
        for key in filter(vectors.__contains__, keys):
            shift = sum(vector.width for vector in state_vectors) - int((owners == key).argmax())
            for rotation in self.space.state_rotations:
                if rotation.columns[0] < len(owners) and owners[rotation.columns[0]] == key:
                    rotations.append(replace(rotation, columns=[column + shift for column in rotation.columns]))
            state_vectors.append(Vector(GOAL + key, [GOAL + name for name in vectors[key].names]))
        return replace(
            self,
            state=np.hstack([self.state, *(last[:, owners == key] for key in keys if key in vectors)]),
            state_vectors=state_vectors,
            cameras=self.cameras + [replace(cameras[key], key=GOAL + key) for key in keys if key not in vectors],
            space=replace(self.space, state_rotations=rotations),
            goal_keys=[GOAL + key for key in keys],
        )

    @property
    def present_state(self) -> NDArray[np.float32]:
        """`state` without the goals."""
        return self.state[:, : sum(vector.width for vector in self.state_vectors if vector.key not in self.goal_keys)]

    def _last_timesteps(self, timesteps: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._edges[self.episode_indices(timesteps) + 1] - 1

    def images_at(self, timesteps: NDArray[np.int64]) -> list[NDArray[np.uint8]]:
        """Each camera's resized images at `timesteps` (...), as (..., H, W, 3)."""
        if self.cut_from:
            return self.as_recorded.images_at(self.cut_from[1][timesteps])
        images = self.frames.take(timesteps)
        ends = self.frames.take(self._last_timesteps(timesteps)) if len(images) < len(self.cameras) else []
        return images + [ends[source] for source in self.camera_sources[len(images) :]]

    def with_own_images(self, timesteps: NDArray[np.int64]) -> NDArray[np.int64]:
        """Those of `timesteps` whose own images are in the frame cache, or all of them if there are none."""
        is_kept = self.frames.is_kept[self.cut_from[1][timesteps] if self.cut_from else timesteps]
        return timesteps[is_kept] if is_kept.any() else timesteps

    @property
    def camera_sources(self) -> list[int]:
        """For each camera, the index of the camera that took its images: itself, unless it is a goal."""
        keys = [camera.key for camera in self.cameras]
        return [keys.index(key.removeprefix(GOAL) if key in self.goal_keys else key) for key in keys]

    def goal_of(self, episode: int) -> dict[str, NDArray[Any]]:
        """Its goals, as a caller gives them."""
        last = np.array(self.episodes[episode][-1])
        ends = np.cumsum([v.width for v in self.state_vectors], dtype=int)
        values = [*np.split(self.state[last], ends)[:-1], *self.images_at(last)]
        for place, camera in enumerate(self.cameras, len(self.state_vectors)):
            if camera.depth_range:
                levels = values[place][..., :1]
                values[place] = np.interp(levels, (1, 255), camera.depth_range) * (levels > 0)
        keys = [feature.key for group in (self.state_vectors, self.cameras) for feature in group]
        return {key: value for key, value in zip(keys, values, strict=True) if key in self.goal_keys}

    def timesteps_of(self, episodes: list[int]) -> NDArray[np.int64]:
        return np.concatenate(
            [np.arange(0), *(np.arange(self.episodes[e].start, self.episodes[e].stop) for e in episodes)]
        )

    def episode_indices(self, timesteps: NDArray[np.int64]) -> NDArray[np.int64]:
        """The index of each timestep's episode in `episodes`."""
        return np.searchsorted(self._edges, timesteps, side="right") - 1

    def windows(self, timesteps: NDArray[np.int64], config: PolicyConfig, with_images: bool = True) -> Windows:
        """The sample at each timestep. Beyond the ends of its stretch, the nearest timestep is repeated."""
        wanted = timesteps[:, None] + np.arange(config.n_window_actions) - (config.n_obs_steps - 1)
        taken = wanted.clip(*self.stretch_bounds(timesteps[:, None]))
        observed = taken[:, : config.n_obs_steps]
        images = self.images_at(observed[:, -config.n_frames :]) if with_images else []
        state = torch.from_numpy(self.state.take(observed, axis=0))
        task = torch.from_numpy(self.task_numbers[timesteps])
        observation = Observation(state, list(map(torch.from_numpy, images)), task=task)
        if config.memory_steps:
            ages = config.memory_stride * np.arange(config.memory_steps)[::-1]
            observation = observation._replace(history=torch.from_numpy(self.timeline.before(timesteps, ages)))
        actions = self.actions.take(taken, axis=0)
        if any(rotation.is_endless for rotation in self.space.rotations):
            actions = self.space.short_way(
                actions, self.space.pose(self.state[timesteps], self.actions[timesteps])[:, None]
            )
        return Windows(observation, torch.from_numpy(actions), torch.from_numpy(taken != wanted))

    def holding_out(self, episodes: list[int]) -> "Split":
        return Split(self, sorted(self.episodes.keys() - episodes), sorted(episodes))


@dataclass(frozen=True)
class Split:
    """A dataset, with the episodes to train on and those held out."""

    dataset: Dataset
    training: list[int]
    held_out: list[int]
    # The episodes of either list that teach what a policy does not know yet: corrections, and what a fine-tune adds.
    new: list[int] = field(default_factory=list)

    def on(self, dataset: Dataset) -> "Split":
        """The same split, for a dataset that was cut from this one."""
        return Split(
            dataset,
            *([e for e in episodes if e in dataset.episodes] for episodes in (self.training, self.held_out, self.new)),
        )

    @functools.cached_property
    def training_timesteps(self) -> NDArray[np.int64]:
        return self.dataset.timesteps_of(self.training)

    def identity(self) -> dict[str, Any]:
        dataset = self.dataset
        is_marked = dataset.roles <= Role.DISCARDED  # The later roles are inferred, by rules that may change.
        return {
            "features": [
                item.key for group in (dataset.state_vectors, dataset.cameras, dataset.action_vectors) for item in group
            ],
            "episodes": len(dataset.episodes),
            "held_out_episodes": len(self.held_out),
            "frames": len(dataset.actions),
            "fingerprint": dataset.fingerprint,
            "held_out_places": np.flatnonzero(np.isin(list(dataset.episodes), self.held_out)).tolist(),
            "tasks_fingerprint": hashlib.sha256(dataset.task_numbers.tobytes()).hexdigest()[:16],
            "fps": dataset.fps,
            "column_names": [vector.names for vector in dataset.state_vectors + dataset.action_vectors],
            "marks_fingerprint": hashlib.sha256(np.where(is_marked, dataset.roles, 0).tobytes()).hexdigest()[:16],
        }
