"""Which timestep, under which augmentation, each place in the global batch shows at each training step."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from vqtrain.learning import settings
from vqtrain.learning.order import SampleOrder, generator
from vqtrain.learning.setup import Setup

Integers = NDArray[np.int64]

# A short run has time to use its samples less often.
_FEWEST_SAMPLES = 2000
_MOST_BYTES = 6e8
# Samples are always encoded in the same groups, since rounding depends on a batch's size.
GROUP = 4


class SampleSchedule:
    """Each place in the batch has samples of its own, so a rank needs to encode and hold only those of its places.

    The steps come in rounds. A round has as many samples as fit in memory, and passes over them many times. Sample n
    belongs to place n % batch size. All of it follows from the seed, so a checkpoint needs none of it.
    """

    def __init__(self, setup: Setup, bytes_per_timestep: int) -> None:
        self.seed = setup.seed
        self.steps = setup.transformer_steps
        self.batch_size = setup.global_batch_size
        self.timesteps_in_a_group = GROUP + setup.policy.n_frames - 1
        n_batches = max(
            len(self.steps) / settings.USES_OF_AN_IMAGE, min(len(self.steps), _FEWEST_SAMPLES / self.batch_size)
        )
        n_bytes = n_batches * self.batch_size * bytes_per_timestep * self.timesteps_in_a_group / GROUP
        self.n_rounds = math.ceil(n_bytes / _MOST_BYTES)
        self.batches_in_a_round = GROUP * math.ceil(n_batches / self.n_rounds / GROUP)
        self.steps_in_a_round = math.ceil(len(self.steps) / self.n_rounds)
        self.samples_in_a_round = self.batches_in_a_round * self.batch_size

        dataset = setup.curriculum.split.dataset
        samples = np.arange(self.n_rounds * self.samples_in_a_round)
        # By sample:
        self.timesteps = SampleOrder(dataset.with_own_images(setup.curriculum.epoch()), setup.seed).take(
            0, len(samples)
        )
        self.augmentations = samples
        if setup.policy.n_frames > 1:
            # A group shows consecutive timesteps under one augmentation, so that its samples share their history.
            self.augmentations = self._first_of_group(samples)
            first_timesteps = self.timesteps[self.augmentations]
            later = first_timesteps + samples // self.batch_size % GROUP
            self.timesteps = np.minimum(later, dataset.stretch_bounds(first_timesteps)[1])
        self._order_of_pass = functools.lru_cache(maxsize=1)(self._shuffled)

    def samples_at(self, step: int) -> Integers:
        """The sample at each place of the global batch."""
        round_, done = divmod(step - self.steps.start, self.steps_in_a_round)
        pass_, position = divmod(done, self.batches_in_a_round)
        batches = round_ * self.batches_in_a_round + self._order_of_pass(round_, pass_)[position]
        return np.asarray(batches * self.batch_size + np.arange(self.batch_size))

    def _shuffled(self, round_: int, pass_: int) -> Integers:
        """(steps, places). The first pass goes in order, which spreads the encoding evenly over its steps."""
        batches = np.arange(self.batches_in_a_round)[:, None].repeat(self.batch_size, axis=1)
        return generator(self.seed, "views", round_, pass_).permuted(batches, axis=0) if pass_ else batches

    def groups_of(self, samples: Integers) -> Integers:
        """The groups (n, GROUP) that hold any of `samples`."""
        return np.unique(self._first_of_group(samples))[:, None] + self.batch_size * np.arange(GROUP)

    def _first_of_group(self, samples: Integers) -> Integers:
        return samples - samples // self.batch_size % GROUP * self.batch_size

    def of_last_round(self, place: int) -> Integers:
        return np.arange(place, len(self.timesteps), self.batch_size)[-self.batches_in_a_round :]
