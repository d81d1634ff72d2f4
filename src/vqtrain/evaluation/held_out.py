"""Errors on recorded episodes, beside those of policies that learn nothing, and under conditions that a robot meets."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map, tree_map_only

from vqtrain.data.dataset import Split
from vqtrain.data.scenery import find_scenes
from vqtrain.evaluation.dry_run import dry_runs
from vqtrain.evaluation.heading import Compass
from vqtrain.evaluation.prediction import greedy_chunks
from vqtrain.learning.augmentation import Augmentation
from vqtrain.learning.order import generator
from vqtrain.learning.pauses import active_stretches
from vqtrain.observation import Observation
from vqtrain.policy.model import VQBeT

Errors = dict[str, Any]
Rows = NDArray[np.int64]

_BATCH_SIZE = 32
_MOST_ROWS_FOR_TRIALS, _MOST_DRY_RUNS, _MOST_ROWS_FOR_EPISODES = 600, 10, 4000
# Each frame costs a hundred times what a state does.
_MOST_FRAMES_FOR_TRIALS, _MOST_FRAMES_FOR_EPISODES = 128, 600
CHANGES = {
    "other light": Augmentation(light=True),
    "a shifted camera": Augmentation(shift=True),
    "added things": Augmentation(objects=True),
    "another tablecloth": Augmentation(paint=True),
}
# As a share of each column's deviation.
_PUSH = 0.1
# A joint is idle if the mean action misses it by less than this share of its range.
_IDLE_BELOW = 0.02


class _Stopped(Exception):
    pass


def measure(
    model: VQBeT,
    split: Split,
    most_rows: int | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    in_changed_rooms: bool = True,
) -> Errors | None:
    """On the held-out episodes, or if there are none, on all. None if it gave up because of `should_stop`."""
    try:
        examiner = _Examiner(model, split, should_stop)
        return examiner.errors(most_rows) | (examiner.in_changed_rooms() if in_changed_rooms else {})
    except _Stopped:
        return None


def episode_errors(model: VQBeT, split: Split) -> dict[int, float]:
    """Each episode's error over whole chunks, as a share of the mean action's over all episodes."""
    return _Examiner(model, split, lambda: False).by_episode()


def _spread_out(rows: Rows, most: int | None) -> Rows:
    return rows[:: (len(rows) - 1) // (most or len(rows)) + 1]


@dataclass
class _Examiner:
    model: VQBeT
    split: Split
    should_stop: Callable[[], bool]

    def __post_init__(self) -> None:
        self.dataset, self.config, rows = self.split.dataset, self.model.config, self.split.training_rows
        self.episodes = self.split.held_out or self.split.training
        self.drives = self.dataset.space.drives
        self.mean_action = self.dataset.actions[rows].mean(axis=0, dtype=np.float64)
        self.ranges = np.ptp(self.dataset.actions[rows], axis=0)
        self.stretches = active_stretches(self.dataset, self.config)
        self.active = {e: np.concatenate(list(map(np.array, own))) for e, own in self.stretches.items()}

    def errors(self, most_rows: int | None) -> Errors:
        rows = self._sampled(self.dataset.rows_of(self.episodes), most_rows)
        errors = self._of_joints(rows) | self._trials() | self._heeding() | self._dry_runs() | self._old_and_new()
        # A robot that stands still never leaves the path, so stalls count too.
        drift = (
            errors["dry_run_departure"] + errors["dry_run_stalls"]
            if "dry_run_stalls" in errors
            else errors["chunk_error"]
        )
        return {"drift": drift} | errors

    def by_episode(self) -> dict[int, float]:
        in_all = _MOST_FRAMES_FOR_EPISODES if self.dataset.cameras else _MOST_ROWS_FOR_EPISODES
        most = int(np.clip(in_all // len(self.active), 4, 32))
        rows = np.concatenate([self._sampled(span, most) for span in self.active.values()])
        (recorded, is_real), places = self._recorded(rows), self.dataset.episode_places(rows)
        misses, scales = np.abs(self._predict(self._observe(rows)) - recorded), self._scales(recorded, is_real)
        errors = [misses[places == n][is_real[places == n]].mean(axis=0) @ scales for n in range(len(self.active))]
        return dict(zip(self.active, map(float, errors), strict=True))

    def _sampled(self, rows: Rows, most: int | None) -> Rows:
        return _spread_out(self.dataset.with_own_frames(rows), most)

    def _recorded(self, rows: Rows) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The chunks (B, C, A) that follow `rows`, and which of their steps (B, C) lie inside the episode."""
        windows, first = self.dataset.windows(rows, self.config, with_frames=False), self.config.n_obs_steps - 1
        steps = slice(first, first + self.config.action_chunk_size)
        return windows.actions[:, steps].numpy(), ~windows.is_padding[:, steps].numpy()

    def _in_batches(self, rows: Rows, work: Callable[[Rows], Any]) -> list[Any]:
        results = []
        for start in range(0, len(rows), _BATCH_SIZE):
            if self.should_stop():
                raise _Stopped
            results.append(work(rows[start : start + _BATCH_SIZE]))
        return results

    @torch.no_grad()
    def _observe(self, rows: Rows, change: Callable[[Observation, Rows], Observation] | None = None) -> Observation:
        """With the frames encoded, so that several trials share that work. `change` alters a batch before that."""

        def encode(part: Rows) -> Observation:
            seen = self.dataset.windows(part, self.config).observation
            seen = change(seen, part) if change else seen
            cameras = self.model.camera_features(self.model.encode_frames(seen.frames), seen.task)
            return seen._replace(frames=[], encoded=cameras)

        joined: Observation = tree_map(
            lambda *parts: None if parts[0] is None else torch.cat(parts), *self._in_batches(rows, encode)
        )
        return joined

    def _predict(self, seen: Observation) -> NDArray[np.float32]:
        def predict(part: Rows) -> NDArray[np.float32]:
            return greedy_chunks(self.model, tree_map_only(torch.Tensor, lambda whole: whole[part], seen))

        return np.concatenate(self._in_batches(np.arange(len(seen.state)), predict))

    def _scales(self, recorded: NDArray[np.float32], is_real: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Joints differ in their units, so each is weighed by the mean action's error. An idle one weighs nothing."""
        mean = np.abs(self.mean_action - recorded)[is_real].mean(axis=0)
        moves = (mean > _IDLE_BELOW * self.ranges) & (self.ranges > 1e-6 * np.maximum(1, np.abs(self.mean_action)))
        return np.asarray(1 / np.where(moves, mean * moves.sum(), np.inf))

    def _relative(self, guess: NDArray[Any], recorded: NDArray[np.float32], is_real: NDArray[np.bool_]) -> float:
        return float(np.abs(guess - recorded)[is_real].mean(axis=0) @ self._scales(recorded, is_real))

    def _of_joints(self, rows: Rows) -> Errors:
        """Mean absolute errors over the executed actions, in the dataset's units."""
        dataset, n_executed = self.dataset, self.config.n_executed_actions
        recorded, is_real = self._recorded(rows)
        recorded, is_real = recorded[:, :n_executed], is_real[:, :n_executed]
        is_position, starts = dataset.space.is_followed, dataset.stretch_bounds(rows)[0]
        last, before = (dataset.actions[np.maximum(rows - back, starts)][:, None] for back in (1, 2))
        guesses = {
            "policy": self._predict(self._observe(rows))[:, :n_executed],
            "mean_action": self.mean_action,
            "staying": dataset.space.pose(dataset.state[rows], np.zeros(1))[:, None],
            "moving_on": last + is_position * (last - before) * np.arange(1, n_executed + 1)[:, None],
        }
        errors = {
            name: np.abs(guess - recorded)[is_real].mean(axis=0, dtype=np.float64) for name, guess in guesses.items()
        }
        moves = self._scales(recorded, is_real) > 0
        joints = [
            {"name": name, "is_arm": bool(moves[joint]) and dataset.space.joints[joint].kind != "switch"}
            | {guess: float(values[joint]) for guess, values in errors.items()}
            | ({} if is_position[joint] else {"staying": None})
            for joint, name in enumerate(self.model.features.action_names)
        ]
        return {
            "held_out_error": float(errors["policy"].mean()),
            "held_out_relative_error": self._relative(guesses["policy"], recorded, is_real),
            "joints": joints,
        }

    def _active_rows(self, episodes: list[int]) -> Rows:
        most = _MOST_FRAMES_FOR_TRIALS if self.dataset.cameras else _MOST_ROWS_FOR_TRIALS
        return self._sampled(np.concatenate([self.active[e] for e in episodes]), most)

    def _trials(self) -> Errors:
        """Relative errors over whole chunks: as recorded, with the state pushed, and with each camera shuffled."""
        rows = self._active_rows(self.episodes)
        seen, recorded = self._observe(rows), self._recorded(rows)
        chunks, numbers = self._predict(seen), self.dataset.task_numbers[rows]
        errors: Errors = {"chunk_error": self._relative(chunks, *recorded)}
        if len(self.dataset.episodes_by_task) > 1:
            errors["tasks"] = [
                {
                    "task": task,
                    "chunk_error": self._relative(*(part[numbers == number] for part in (chunks, *recorded))),
                }
                for number, task in enumerate(self.dataset.tasks, 1)
                if number in numbers
            ]
        if self.split.held_out:
            known = self._active_rows(self.split.training)
            errors["training_chunk_error"] = self._relative(self._predict(self._observe(known)), *self._recorded(known))
        if self._is_mostly_driven:
            errors |= Compass(self.split, self.config.action_chunk_size).scores(rows, chunks, recorded[0])
        if self.drives:
            columns, push = list(self.drives.values()), torch.zeros_like(seen.state[:, :1])
            sizes = _PUSH * self.dataset.state[self.split.training_rows][:, columns].std(axis=0)
            push[:, 0, columns] = torch.from_numpy(
                generator(0, "push").choice([-1, 1], (len(rows), len(columns))) * sizes
            ).float()
            errors["pushed_error"] = self._relative(self._predict(seen._replace(state=seen.state + push)), *recorded)
        if seen.encoded and len(self.active) > 1:
            swapped, errors["cameras"] = self._observe(self._as_far_into_another_episode(rows)).encoded or [], []
            for place, camera in enumerate(self.dataset.cameras):
                mixed = [*seen.encoded[:place], swapped[place], *seen.encoded[place + 1 :]]
                error = self._relative(self._predict(seen._replace(encoded=mixed)), *recorded)
                errors["cameras"].append({"name": camera.key, "shuffled_error": error})
        return errors

    def _old_and_new(self) -> Errors:
        """Apart, since a fine-tune should gain on what it adds, and hardly lose on the rest."""
        sides = {"new_error": [e for e in self.episodes if e in self.split.new]}
        sides["old_error"] = [e for e in self.episodes if e not in self.split.new]
        rows = {name: self._active_rows(episodes) for name, episodes in sides.items() if episodes and self.split.new}
        return {
            name: self._relative(self._predict(self._observe(own)), *self._recorded(own)) for name, own in rows.items()
        }

    def in_changed_rooms(self) -> Errors:
        """The relative error over whole chunks under each change to the frames."""
        if not self.dataset.cameras:
            return {}
        rows, scenes = self._active_rows(self.episodes), find_scenes(self.split)

        def disturb(how: Augmentation, seen: Observation, part: Rows) -> Observation:
            for camera, scene, stacks in zip(self.dataset.cameras, scenes, seen.frames, strict=True):
                for row, stack in zip(part.tolist(), stacks, strict=True):
                    how.change_stack(stack, camera, scene, functools.partial(generator, 0, camera.key, row))
            return seen

        chunks = {
            name: self._predict(self._observe(rows, functools.partial(disturb, how))) for name, how in CHANGES.items()
        }
        recorded = self._recorded(rows)
        return {
            "changes": [{"name": name, "chunk_error": self._relative(own, *recorded)} for name, own in chunks.items()]
        }

    def _heeding(self) -> Errors:
        """Errors in episodes' first fifths, where the robot's pose does not yet give the task away."""
        numbers = self.dataset.task_numbers
        tasks = np.unique(numbers[(numbers > 0) & (numbers <= len(self.model.features.tasks))])
        starts = np.concatenate([span[: len(span) // 5 + 1] for span in map(self.active.__getitem__, self.episodes)])
        if len(tasks) < 2 or not len(starts := starts[np.isin(numbers[starts], tasks)]):
            return {}
        rows = self._sampled(starts, _MOST_FRAMES_FOR_TRIALS)

        def misname(seen: Observation, part: Rows) -> Observation:
            others = tasks[(np.searchsorted(tasks, numbers[part]) + 1 + part % (len(tasks) - 1)) % len(tasks)]
            return seen._replace(task=torch.from_numpy(others))

        return {
            name: self._relative(self._predict(self._observe(rows, change)), *self._recorded(rows))
            for name, change in (("start_error", None), ("wrong_task_start_error", misname))
        }

    def _as_far_into_another_episode(self, rows: Rows) -> Rows:
        """There the robot looks much the same, and what differs is what only a camera can tell."""
        starts, lengths = np.array([(span[0], len(span)) for span in self.active.values()]).T
        own = self.dataset.episode_places(rows)
        other = (own + generator(0, "shuffle").integers(1, len(starts), len(rows))) % len(starts)
        return np.asarray(
            starts[other] + np.minimum((rows - starts[own]) * lengths[other] // lengths[own], lengths[other] - 1)
        )

    @property
    def _is_mostly_driven(self) -> bool:
        """A model of the robot that explains fewer actions would find faults that are its own."""
        return 2 * len(self.drives) >= len(self.model.features.action_names)

    def _dry_runs(self) -> Errors:
        if not self._is_mostly_driven:
            return {}
        whole = list(filter(self.dataset.is_whole, self.episodes)) or self.episodes
        episodes = [max(self.stretches[episode], key=len) for episode in _spread_out(np.array(whole), _MOST_DRY_RUNS)]
        if (runs := dry_runs(self.model, self.dataset, episodes, self.should_stop)) is None:
            raise _Stopped
        departure, stalls, runaways = np.mean(runs, axis=0).tolist()
        return {"dry_run_departure": departure, "dry_run_stalls": stalls, "dry_run_runaways": runaways}
