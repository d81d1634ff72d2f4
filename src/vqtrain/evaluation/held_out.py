"""Errors on recorded episodes: compared with simple baselines, and under changes that a real robot will meet."""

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
from vqtrain.evaluation.grasp_precision import grasp_precision
from vqtrain.evaluation.heading import DirectionScorer
from vqtrain.evaluation.prediction import greedy_chunks
from vqtrain.evaluation.replay import replays
from vqtrain.evaluation.scores import ChangeScores, JointScores, Scores
from vqtrain.learning.augmentation import Augmentation
from vqtrain.learning.order import generator
from vqtrain.learning.pauses import active_stretches
from vqtrain.observation import Observation
from vqtrain.policy.model import VQBeT
from vqtrain.runtime.column_stats import ColumnStats

Timesteps = NDArray[np.int64]

_BATCH_SIZE = 32
_MOST_TIMESTEPS_FOR_TRIALS = 600
_MOST_REPLAYS = 10
_MOST_TIMESTEPS_FOR_EPISODES = 4000
# An image costs a hundred times as much as a state.
_MOST_IMAGES_FOR_TRIALS = 128
_MOST_IMAGES_FOR_EPISODES = 600
CHANGES = {  # The names are stored in metrics.jsonl and eval.json.
    "other light": Augmentation(light=True),
    "a shifted camera": Augmentation(shift=True),
    "added things": Augmentation(objects=True),
    "another tablecloth": Augmentation(paint=True),
}
# As a share of each column's standard deviation.
_PERTURBATION = 0.1
# A joint is idle if the mean action misses it by less than this share of its range.
_IDLE_BELOW = 0.02


class _Stopped(Exception):
    pass


def measure(
    model: VQBeT,
    split: Split,
    most_timesteps: int | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    in_changed_scenes: bool = True,
) -> Scores | None:
    """Score the held-out episodes, or all if none is held out. None if `should_stop` interrupted it."""
    try:
        scorer = _Scorer(model, split, should_stop)
        scores = scorer.errors(most_timesteps)
        if in_changed_scenes:
            scores |= scorer.in_changed_scenes()
        return scores
    except _Stopped:
        return None


def chunk_error(model: VQBeT, split: Split) -> float:
    """That one score of `measure`."""
    scorer = _Scorer(model, split, lambda: False)
    return scorer.chunk_error(scorer.episodes)


def episode_errors(model: VQBeT, split: Split) -> dict[int, float]:
    """Each episode's error over whole chunks, as a share of the mean action's over all episodes."""
    return _Scorer(model, split, lambda: False).by_episode()


def _spread_out(timesteps: Timesteps, most: int | None) -> Timesteps:
    return timesteps[:: (len(timesteps) - 1) // (most or len(timesteps)) + 1]


@dataclass
class _Scorer:
    model: VQBeT
    split: Split
    should_stop: Callable[[], bool]

    def __post_init__(self) -> None:
        self.dataset = self.split.dataset
        self.config = self.model.config
        timesteps = self.split.training_timesteps
        self.episodes = self.split.held_out or self.split.training
        self.drives = self.dataset.space.drives
        self.mean_action = self.dataset.actions[timesteps].mean(axis=0, dtype=np.float64)
        self.ranges = np.ptp(self.dataset.actions[timesteps], axis=0)
        self.is_constant = ColumnStats(self.dataset.actions[self.split.training_timesteps]).is_constant
        self.stretches = active_stretches(self.dataset, self.config)
        self.active = {e: np.concatenate(list(map(np.array, spans))) for e, spans in self.stretches.items()}

    def errors(self, most_timesteps: int | None) -> Scores:
        timesteps = self._sampled(self.dataset.timesteps_of(self.episodes), most_timesteps)
        errors = self._of_joints(timesteps)
        errors |= self._trials()
        errors |= grasp_precision(self.model, self.split, lambda starts: self._predict(self._observe(starts)))
        errors |= self._task_following()
        errors |= self._replays()
        errors |= self._old_and_new()
        errors["explained_by_codes"] = self._explained_by_codes()
        if "dry_run_stalls" in errors:
            # A robot that stands still never leaves the path, so stalls count too.
            errors["drift"] = errors["dry_run_departure"] + errors["dry_run_stalls"]
        else:
            errors["drift"] = errors["chunk_error"]
        return errors

    def chunk_error(self, episodes: list[int]) -> float:
        timesteps = self._active_timesteps(episodes)
        return self._relative(self._predict(self._observe(timesteps)), *self._recorded(timesteps))

    @torch.no_grad()
    def _explained_by_codes(self) -> float:
        """The share of the chunks' variance that is left after the tokenizer has encoded and decoded them."""
        timesteps = _spread_out(np.concatenate([self.active[e] for e in self.episodes]), _MOST_TIMESTEPS_FOR_TRIALS)
        windows = self.dataset.windows(timesteps, self.config, with_images=False)
        device = self.model.device
        chunks = self.model.targets(windows.actions.to(device), windows.observation.state.to(device))
        decoded = self.model.tokenizer.decode(self.model.tokenizer.encode(chunks))
        variance = chunks.var(dim=0, correction=0).mean().clamp(min=1e-12)
        return max(0.0, 1 - float((decoded - chunks).square().mean() / variance))

    def by_episode(self) -> dict[int, float]:
        in_all = _MOST_IMAGES_FOR_EPISODES if self.dataset.cameras else _MOST_TIMESTEPS_FOR_EPISODES
        most = int(np.clip(in_all // len(self.active), 4, 32))
        timesteps = np.concatenate([self._sampled(span, most) for span in self.active.values()])
        recorded, is_real = self._recorded(timesteps)
        episode_indices = self.dataset.episode_indices(timesteps)
        misses = np.abs(self._predict(self._observe(timesteps)) - recorded)
        scales = self._scales(recorded, is_real)
        errors = [
            misses[episode_indices == n][is_real[episode_indices == n]].mean(axis=0) @ scales
            for n in range(len(self.active))
        ]
        return dict(zip(self.active, map(float, errors), strict=True))

    def _sampled(self, timesteps: Timesteps, most: int | None) -> Timesteps:
        return _spread_out(self.dataset.with_own_images(timesteps), most)

    def _recorded(self, timesteps: Timesteps) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The chunks (B, C, A) that follow `timesteps`, and which of their steps (B, C) lie inside the episode."""
        windows = self.dataset.windows(timesteps, self.config, with_images=False)
        first = self.config.n_obs_steps - 1
        steps = slice(first, first + self.config.action_chunk_size)
        return windows.actions[:, steps].numpy(), ~windows.is_padding[:, steps].numpy()

    def _in_batches(self, timesteps: Timesteps, work: Callable[[Timesteps], Any]) -> list[Any]:
        results = []
        for start in range(0, len(timesteps), _BATCH_SIZE):
            if self.should_stop():
                raise _Stopped
            results.append(work(timesteps[start : start + _BATCH_SIZE]))
        return results

    @torch.no_grad()
    def _observe(
        self, timesteps: Timesteps, change: Callable[[Observation, Timesteps], Observation] | None = None
    ) -> Observation:
        """Observations with encoded images, so that tests can share that work. `change` is applied before encoding."""

        def encode(part: Timesteps) -> Observation:
            seen = self.dataset.windows(part, self.config).observation
            seen = change(seen, part) if change else seen
            cameras = self.model.camera_features(self.model.encode_images(seen.images), seen.task)
            return seen._replace(images=[], encoded=cameras)

        joined: Observation = tree_map(
            lambda *parts: None if parts[0] is None else torch.cat(parts), *self._in_batches(timesteps, encode)
        )
        return joined

    def _predict(self, seen: Observation) -> NDArray[np.float32]:
        def predict(part: Timesteps) -> NDArray[np.float32]:
            return greedy_chunks(self.model, tree_map_only(torch.Tensor, lambda whole: whole[part], seen))

        return np.concatenate(self._in_batches(np.arange(len(seen.state)), predict))

    def _scales(self, recorded: NDArray[np.float32], is_real: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Joints have different units, so each is divided by the mean action's error. An idle joint gets weight 0."""
        mean = np.abs(self.mean_action - recorded)[is_real].mean(axis=0)
        moves = (mean > _IDLE_BELOW * self.ranges) & ~self.is_constant
        return np.asarray(1 / np.where(moves, mean * moves.sum(), np.inf))

    def _relative(self, guess: NDArray[Any], recorded: NDArray[np.float32], is_real: NDArray[np.bool_]) -> float:
        return float(np.abs(guess - recorded)[is_real].mean(axis=0) @ self._scales(recorded, is_real))

    def _of_joints(self, timesteps: Timesteps) -> Scores:
        """Mean absolute errors over the executed actions, in the dataset's units."""
        dataset = self.dataset
        n_executed = self.config.n_executed_actions
        recorded, is_real = self._recorded(timesteps)
        recorded = recorded[:, :n_executed]
        is_real = is_real[:, :n_executed]
        is_position = dataset.space.is_followed
        starts = dataset.stretch_bounds(timesteps)[0]
        last = dataset.actions[np.maximum(timesteps - 1, starts)][:, None]
        before = dataset.actions[np.maximum(timesteps - 2, starts)][:, None]
        # "staying" and "moving_on" are the stored names of the hold-still and constant-velocity baselines.
        guesses = {
            "policy": self._predict(self._observe(timesteps))[:, :n_executed],
            "mean_action": self.mean_action,
            "staying": dataset.space.pose(dataset.state[timesteps], np.zeros(1))[:, None],
            "moving_on": last + is_position * (last - before) * np.arange(1, n_executed + 1)[:, None],
        }
        errors = {
            name: np.abs(guess - recorded)[is_real].mean(axis=0, dtype=np.float64) for name, guess in guesses.items()
        }
        moves = self._scales(recorded, is_real) > 0
        joints = [
            JointScores(
                name=name,
                is_arm=bool(moves[joint]) and dataset.space.joints[joint].kind != "switch",
                policy=float(errors["policy"][joint]),
                mean_action=float(errors["mean_action"][joint]),
                staying=float(errors["staying"][joint]) if is_position[joint] else None,
                moving_on=float(errors["moving_on"][joint]),
            )
            for joint, name in enumerate(self.model.features.action_names)
        ]
        return {
            "held_out_error": float(errors["policy"].mean()),
            "held_out_relative_error": self._relative(guesses["policy"], recorded, is_real),
            "joints": joints,
        }

    def _active_timesteps(self, episodes: list[int]) -> Timesteps:
        most = _MOST_IMAGES_FOR_TRIALS if self.dataset.cameras else _MOST_TIMESTEPS_FOR_TRIALS
        return self._sampled(np.concatenate([self.active[e] for e in episodes]), most)

    def _trials(self) -> Scores:
        """Relative errors over whole chunks: as recorded, with the state perturbed, and with each camera shuffled."""
        timesteps = self._active_timesteps(self.episodes)
        seen = self._observe(timesteps)
        recorded = self._recorded(timesteps)
        chunks = self._predict(seen)
        numbers = self.dataset.task_numbers[timesteps]
        errors: Scores = {"chunk_error": self._relative(chunks, *recorded)}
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
            errors["training_chunk_error"] = self.chunk_error(self.split.training)
        if self._is_mostly_driven:
            errors |= DirectionScorer(self.split, self.config.action_chunk_size).scores(timesteps, chunks, recorded[0])
        if self.drives:
            columns = list(self.drives.values())
            perturbation = torch.zeros_like(seen.state[:, :1])
            sizes = _PERTURBATION * self.dataset.state[self.split.training_timesteps][:, columns].std(axis=0)
            signs = generator(0, "push").choice([-1, 1], (len(timesteps), len(columns)))
            perturbation[:, 0, columns] = torch.from_numpy(signs * sizes).float()
            perturbed = seen._replace(state=seen.state + perturbation)
            errors["pushed_error"] = self._relative(self._predict(perturbed), *recorded)
        if seen.encoded and len(self.active) > 1:
            swapped = self._observe(self._as_far_into_another_episode(timesteps)).encoded or []
            errors["cameras"] = []
            for index, camera in enumerate(self.dataset.cameras):
                mixed = [*seen.encoded[:index], swapped[index], *seen.encoded[index + 1 :]]
                error = self._relative(self._predict(seen._replace(encoded=mixed)), *recorded)
                errors["cameras"].append({"name": camera.key, "shuffled_error": error})
        return errors

    def _old_and_new(self) -> Scores:
        """Separate errors, because a fine-tune should improve on the new episodes and lose little on the old ones."""
        errors: Scores = {}
        if new := [e for e in self.episodes if e in self.split.new]:
            errors["new_error"] = self.chunk_error(new)
        if self.split.new and (old := [e for e in self.episodes if e not in self.split.new]):
            errors["old_error"] = self.chunk_error(old)
        return errors

    def in_changed_scenes(self) -> Scores:
        """The relative error over whole chunks under each change to the images."""
        if not self.dataset.cameras:
            return {}
        timesteps = self._active_timesteps(self.episodes)
        scenes = find_scenes(self.split)

        def augment(how: Augmentation, seen: Observation, part: Timesteps) -> Observation:
            for camera, scene, stacks in zip(self.dataset.cameras, scenes, seen.images, strict=True):
                for timestep, stack in zip(part.tolist(), stacks, strict=True):
                    how.change_stack(stack, camera, scene, functools.partial(generator, 0, camera.key, timestep))
            return seen

        chunks = {
            name: self._predict(self._observe(timesteps, functools.partial(augment, how)))
            for name, how in CHANGES.items()
        }
        recorded = self._recorded(timesteps)
        changes = [
            ChangeScores(name=name, chunk_error=self._relative(chunk, *recorded)) for name, chunk in chunks.items()
        ]
        return {"changes": changes}

    def _task_following(self) -> Scores:
        """Errors in the first fifth of each episode, where the robot's pose does not yet reveal the task."""
        numbers = self.dataset.task_numbers
        tasks = np.unique(numbers[(numbers > 0) & (numbers <= len(self.model.features.tasks))])
        starts = np.concatenate([span[: len(span) // 5 + 1] for span in map(self.active.__getitem__, self.episodes)])
        if len(tasks) < 2 or not len(starts := starts[np.isin(numbers[starts], tasks)]):
            return {}
        timesteps = self._sampled(starts, _MOST_IMAGES_FOR_TRIALS)

        def misname(seen: Observation, part: Timesteps) -> Observation:
            others = tasks[(np.searchsorted(tasks, numbers[part]) + 1 + part % (len(tasks) - 1)) % len(tasks)]
            return seen._replace(task=torch.from_numpy(others))

        recorded = self._recorded(timesteps)
        return {
            "start_error": self._relative(self._predict(self._observe(timesteps)), *recorded),
            "wrong_task_start_error": self._relative(self._predict(self._observe(timesteps, misname)), *recorded),
        }

    def _as_far_into_another_episode(self, timesteps: Timesteps) -> Timesteps:
        """Timesteps equally far into another episode. The pose is similar there, so mainly the scene differs."""
        starts, lengths = np.array([(span[0], len(span)) for span in self.active.values()]).T
        current = self.dataset.episode_indices(timesteps)
        other = (current + generator(0, "shuffle").integers(1, len(starts), len(timesteps))) % len(starts)
        offsets = (timesteps - starts[current]) * lengths[other] // lengths[current]
        return np.asarray(starts[other] + np.minimum(offsets, lengths[other] - 1))

    @property
    def _is_mostly_driven(self) -> bool:
        """If our model of the robot explains fewer actions, its errors would be blamed on the policy."""
        return 2 * len(self.drives) >= len(self.model.features.action_names)

    def _replays(self) -> Scores:
        if not self._is_mostly_driven:
            return {}
        whole = list(filter(self.dataset.is_whole, self.episodes)) or self.episodes
        episodes = [max(self.stretches[episode], key=len) for episode in _spread_out(np.array(whole), _MOST_REPLAYS)]
        if (runs := replays(self.model, self.dataset, episodes, self.should_stop)) is None:
            raise _Stopped
        departure, stalls, runaways = np.mean(runs, axis=0).tolist()
        return {"dry_run_departure": departure, "dry_run_stalls": stalls, "dry_run_runaways": runaways}
