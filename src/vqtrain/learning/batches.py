"""Each update's micro-batches, as a function of the seed and the position in the run."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vqtrain import console
from vqtrain.device import as_current
from vqtrain.learning.batch import Batch
from vqtrain.learning.feature_cache.features import CachedFeatures
from vqtrain.learning.loss_terms import LOSS_TERMS
from vqtrain.learning.method import transforms_for
from vqtrain.learning.order import SampleOrder, generator
from vqtrain.learning.setup import Setup
from vqtrain.learning.transforms import Transform
from vqtrain.policy.model import VQBeT


class Batches:
    """Samples the global batch and then takes this rank's part, so results do not depend on the number of ranks."""

    def __init__(self, setup: Setup, model: VQBeT, device: torch.device, rank: int, n_ranks: int) -> None:
        split = setup.curriculum.split
        self.setup = setup
        self.dataset = split.dataset
        self.timesteps = split.training_timesteps
        self.device = device
        self.order = SampleOrder(setup.curriculum.epoch(), setup.seed)
        self.global_size = setup.global_batch_size
        micro_batches = np.array_split(np.arange(self.global_size), setup.n_micro_batches)
        # For each micro-batch, this rank's indices in the global batch.
        self.parts = [np.array_split(indices, n_ranks)[rank] for indices in micro_batches]
        self.transforms = transforms_for(setup)
        by_term = {name: LOSS_TERMS[name].targets(setup) for name in model.loss_terms}
        self.targets = {name: targets for name, targets in by_term.items() if targets is not None}
        self._features: CachedFeatures | None = None

    def prepare_features(self, model: VQBeT) -> None:
        """Call before phase 2. With a frozen encoder, batches then hold cached features instead of images."""
        if self.setup.has_frozen_encoder and model.cameras:
            self._features = CachedFeatures(self.setup, model, np.concatenate(self.parts))
            schedule = self._features.schedule
            if (n_slow := schedule.batches_per_round) < (n_steps := schedule.steps_per_round):
                console.say(
                    f"Note: The first {n_slow:,} of every {n_steps:,} steps also prepare images, so they are slower."
                )

    def close(self) -> None:
        if self._features:
            self._features.close()

    def encoding_seconds(self) -> tuple[float, float]:
        return self._features.encoding_seconds() if self._features else (0, 0)

    def _draws(self, step: int, timesteps: NDArray[np.int64]) -> dict[Transform, NDArray[Any]]:
        def generators(purpose: str) -> np.random.Generator:
            return generator(self.setup.seed, purpose, step)

        return {transform: transform.draw(timesteps, generators) for transform in self.transforms}

    def _batch(self, timesteps: NDArray[np.int64], with_images: bool, draws: dict[Transform, NDArray[Any]]) -> Batch:
        windows = self.dataset.windows(timesteps, self.setup.policy, with_images)
        targets = {name: torch.from_numpy(values[timesteps]) for name, values in self.targets.items()}
        batch = Batch(*windows, draws={}, targets=targets, cached_features=[])
        for transform, drawn in draws.items():
            batch = transform.apply(batch, torch.from_numpy(drawn))
        return batch

    def gather(self, step: int, n_samples_before: int, observes: bool) -> list[Batch]:
        """On the host, except for cached features. Without `observes`, no image is read and no transform applied."""
        if features := self._features:
            samples = features.schedule.samples_at(step)
            timesteps = features.schedule.timesteps[samples]
        else:
            timesteps = self.order.take(n_samples_before, self.global_size)
        draws = self._draws(step, timesteps) if observes else {}
        batches = []
        for part in self.parts:
            part_draws = {transform: drawn[part] for transform, drawn in draws.items()}
            batch = self._batch(timesteps[part], observes and not features, part_draws)
            if features:
                batch = batch._replace(cached_features=features.take(samples[part]))
            batches.append(batch)
        return batches

    def to_device(self, batch: Batch) -> Batch:
        def move(tensor: Tensor) -> Tensor:
            if self.device.type == "cuda" and tensor.is_cpu:
                return tensor.pin_memory().to(self.device, non_blocking=True)
            return tensor.to(self.device)

        moved: Batch = tree_map_only(Tensor, move, batch)
        return moved

    def latest(self, most: int) -> Iterator[tuple[int, NDArray[np.int64], list[Tensor] | None]]:
        """This rank's part of a sample of the training timesteps, in numbered groups, with any cached features."""
        timesteps = self.timesteps[:: len(self.timesteps) // most + 1]
        for position in np.concatenate(self.parts).tolist():
            if features := self._features:
                samples = features.schedule.of_last_round(position)[: max(1, most // self.global_size)]
                yield position, features.schedule.timesteps[samples], features.take(samples)
            elif len(group := timesteps[position :: self.global_size]):
                yield position, group, None

    def same_on_every_rank(self, step: int, size: int, observes: bool = False) -> Batch:
        random = generator(self.setup.seed, "shared", step)
        timesteps = random.choice(self.timesteps, size, replace=size > len(self.timesteps))
        draws = self._draws(step, timesteps) if observes else {}
        return self.to_device(self._batch(timesteps, observes, draws))

    def stream(self, steps: range, n_samples_before: int, observes: bool) -> Iterator[list[Batch]]:
        """The micro-batches of each step, on the device. On a GPU, a thread prefetches those of the next step."""

        def prepare(step: int) -> list[Batch]:
            with as_current(self.device):
                batches = self.gather(step, n_samples_before + (step - steps.start) * self.global_size, observes)
                return list(map(self.to_device, batches))

        # On a CPU the feature cache prefetches, and MPS cannot encode images during an update.
        if self.device.type in ("cpu", "mps") or not steps:
            yield from map(prepare, steps)
            return
        # Both threads use the device's default stream, which keeps their work in order.
        with ThreadPoolExecutor(1) as worker:
            upcoming = worker.submit(prepare, steps.start)
            for step in steps:
                current = upcoming.result()
                if step + 1 in steps:
                    upcoming = worker.submit(prepare, step + 1)
                yield current
