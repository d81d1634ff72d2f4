"""The augmented state histories, and their targets, that train the policy's memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.learning import settings
from vqtrain.learning.alignment import aligned_progress
from vqtrain.learning.batch import Batch
from vqtrain.learning.perturbation import StatePerturbation
from vqtrain.learning.retries import MissedGrasp
from vqtrain.learning.setup import Setup
from vqtrain.learning.transforms import Generators, Timesteps, Transform, register_transform
from vqtrain.runtime.status import NEAR_THE_END


@register_transform("history")
class HistoryAugmentation(Transform):
    """Adds the history (B, H, S), with a random speed and noise, and sometimes without its start.

    It also adds the target `progress` (B, H), which is NaN where it is unknown.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        perturbation = StatePerturbation(setup)
        self.policy = setup.policy
        self.misses = MissedGrasp(setup)
        self.dataset = setup.curriculum.split.dataset
        self.timeline = self.dataset.timeline
        self.progress = np.full(len(self.timeline.states), np.nan, np.float32)
        self.progress[self.timeline.places] = aligned_progress(setup.curriculum)
        self.noise_scale = np.hypot(
            perturbation.noise_scale, settings.HISTORY_NOISE * perturbation.perturbation_scale
        ).astype(np.float32)
        self.steps = np.arange(self.policy.memory_steps)

    def draw(self, timesteps: Timesteps, generators: Generators) -> NDArray[Any]:
        """(B, H, S + 2): the states, each one's share of the newest state's perturbation, and the progress."""
        random = generators("history")
        # After a simulated missed grasp, the history includes that grasp and then returns to its approach.
        is_missed = self.misses.is_missed(timesteps, generators)
        grasps = np.where(is_missed, self.misses.grasp_timesteps[timesteps], timesteps)
        carry_shares = is_missed * random.random(len(timesteps))
        n_carried = (carry_shares * settings.EMPTY_HANDED_SECONDS * self.dataset.fps).astype(int)
        _, last = self.dataset.stretch_bounds(timesteps)
        ends = np.minimum(grasps + n_carried + is_missed * self.policy.memory_stride, last)
        places = self.timeline.places[ends, None] - self._ages(ends, random)
        places[:, -1] = self.timeline.places[timesteps]
        states = self.timeline.states[places]
        progress = self.progress[places]
        for sample in np.flatnonzero(is_missed):
            is_empty = places[sample] > self.timeline.places[grasps[sample]]
            progress[sample, is_empty] = progress[sample, -1]
            is_empty[-1] = True
            states[sample, is_empty, self.misses.columns[timesteps[sample]]] = self.misses.readings[timesteps[sample]]

        # Copies of the first state pad the history's start. They are identical on a robot, so they get the same noise.
        originals = np.maximum(self.steps, (places == places[:, :1]).cumprod(axis=1).sum(axis=1, keepdims=True) - 1)
        noise = random.standard_normal(states.shape, np.float32) * self.noise_scale
        noise[:, -1] = 0
        states += noise[np.arange(len(timesteps))[:, None], originals]
        progress[originals > self.steps] = np.nan
        persistence = settings.HISTORY_PERSISTENCE ** (self.steps[-1] - originals)
        return np.dstack([states, persistence, progress]).astype(np.float32)

    def _ages(self, timesteps: Timesteps, random: np.random.Generator) -> NDArray[np.int64]:
        """(B, H): how many timesteps before `timesteps` each remembered state lies."""
        paces = random.lognormal(0, settings.HISTORY_PACE_SPREAD, (len(timesteps), 1))
        jitter = random.lognormal(0, settings.HISTORY_STEP_SPREAD, (len(timesteps), len(self.steps)))
        strides = self.policy.memory_stride * paces * jitter
        # Add a random standstill, but not during a demonstrated wait, because the memory must learn that wait's length.
        earlier = self.timeline.before(timesteps, np.array([0, self.policy.memory_stride]))
        is_moving = (np.abs(earlier[:, 0] - earlier[:, 1]) > self.noise_scale).any(axis=1)
        may_stand = is_moving | (self.progress[self.timeline.places[timesteps]] > NEAR_THE_END)
        stands = may_stand & (random.random(len(timesteps)) < settings.HISTORY_STANDSTILL)
        n_still = stands * random.integers(len(self.steps) // 3 + 1, size=len(timesteps))
        strides[self.steps < n_still[:, None]] = 0
        ages = strides.cumsum(axis=1)[:, ::-1] - strides[:, :1]
        starts_late = random.random(len(timesteps)) < settings.HISTORY_LATE_START
        shares_known = np.where(starts_late, random.random(len(timesteps)) ** 2, 1)
        return np.asarray(np.minimum(ages, (shares_known * self.timeline.ages[timesteps])[:, None]).round(), np.int64)

    def apply(self, batch: Batch, drawn: Tensor) -> Batch:
        states = drawn[..., :-2]
        persistence = drawn[..., -2:-1]
        progress = drawn[..., -1]
        # A robot drifts off its path gradually, so the history must not reveal the perturbation as a sudden jump.
        history = states + persistence * batch.draws["state_noise"][:, -1:]
        observation = batch.observation._replace(history=history)
        return batch._replace(observation=observation, targets=batch.targets | {"progress": progress})
