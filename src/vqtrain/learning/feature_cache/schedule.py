"""Which timestep and augmentation each position in the global batch gets at each training step."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from vqtrain.learning import settings
from vqtrain.learning.order import SampleOrder, generator
from vqtrain.learning.setup import Setup

Integers = NDArray[np.int64]

# A short run has at least this many samples, and so reuses each one less often.
_MIN_SAMPLES = 2000
# Of one round. A CPU holds two, since it encodes the next one ahead.
_MAX_BYTES = 4e8
# Samples are always encoded in the same groups, because rounding errors depend on the batch size.
GROUP_SIZE = 4


class SampleSchedule:
    """Each batch position has its own samples, so a rank encodes and stores only the samples of its positions.

    Training steps are divided into rounds. A round has as many samples as fit in the cache, and makes many passes over
    them. Sample n belongs to position n % batch size. All this follows from the seed, so checkpoints omit it.
    """

    def __init__(self, setup: Setup, bytes_per_timestep: int) -> None:
        self.seed = setup.seed
        self.steps = setup.transformer_steps
        self.batch_size = setup.global_batch_size
        self.timesteps_per_group = GROUP_SIZE + setup.policy.n_frames - 1
        # The number of distinct batches in the whole run.
        n_for_full_reuse = len(self.steps) / settings.USES_PER_IMAGE
        n_batches = max(n_for_full_reuse, min(len(self.steps), _MIN_SAMPLES / self.batch_size))
        n_bytes = n_batches * self.batch_size * bytes_per_timestep * self.timesteps_per_group / GROUP_SIZE
        self.n_rounds = math.ceil(n_bytes / _MAX_BYTES)
        self.batches_per_round = GROUP_SIZE * math.ceil(n_batches / self.n_rounds / GROUP_SIZE)
        self.steps_per_round = math.ceil(len(self.steps) / self.n_rounds)
        self.samples_per_round = self.batches_per_round * self.batch_size

        dataset = setup.curriculum.split.dataset
        samples = np.arange(self.n_rounds * self.samples_per_round)
        order = SampleOrder(dataset.with_own_images(setup.curriculum.epoch()), setup.seed)
        # Both are indexed by sample.
        self.timesteps = order.take(0, len(samples))
        self.augmentations = samples
        if setup.policy.n_frames > 1:
            # A group has consecutive timesteps and one augmentation, so that its samples share earlier images.
            self.augmentations = self._first_of_group(samples)
            first_timesteps = self.timesteps[self.augmentations]
            later = first_timesteps + samples // self.batch_size % GROUP_SIZE
            self.timesteps = np.minimum(later, dataset.stretch_bounds(first_timesteps)[1])
        self._order_of_pass = functools.lru_cache(maxsize=1)(self._shuffled)

    def samples_at(self, step: int) -> Integers:
        """The sample at each position of the global batch."""
        round_, done = divmod(step - self.steps.start, self.steps_per_round)
        pass_, position = divmod(done, self.batches_per_round)
        batches = round_ * self.batches_per_round + self._order_of_pass(round_, pass_)[position]
        return np.asarray(batches * self.batch_size + np.arange(self.batch_size))

    def _shuffled(self, round_: int, pass_: int) -> Integers:
        """Batch numbers (steps, positions). The first pass is not shuffled, which spreads the encoding evenly."""
        batches = np.arange(self.batches_per_round)[:, None].repeat(self.batch_size, axis=1)
        return generator(self.seed, "views", round_, pass_).permuted(batches, axis=0) if pass_ else batches

    def groups_of(self, samples: Integers) -> Integers:
        """The groups (n, GROUP_SIZE) that hold any of `samples`."""
        return np.unique(self._first_of_group(samples))[:, None] + self.batch_size * np.arange(GROUP_SIZE)

    def _first_of_group(self, samples: Integers) -> Integers:
        return samples - samples // self.batch_size % GROUP_SIZE * self.batch_size

    def of_round(self, round_: int, positions: Integers) -> Integers:
        batches = round_ * self.batches_per_round + np.arange(self.batches_per_round)
        return np.ravel(batches[:, None] * self.batch_size + positions)

    def of_last_round(self, position: int) -> Integers:
        return self.of_round(self.n_rounds - 1, np.array([position]))
