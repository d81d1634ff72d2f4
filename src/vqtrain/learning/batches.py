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
    """Draws for the global batch and then takes this rank's slices, so that the number of ranks changes nothing."""

    def __init__(self, setup: Setup, model: VQBeT, rank: int, n_ranks: int) -> None:
        split = setup.curriculum.split
        self.setup = setup
        self.dataset = split.dataset
        self.timesteps = split.training_timesteps
        self.device = model.device
        self.order = SampleOrder(setup.curriculum.epoch(), setup.seed)
        self.global_size = setup.global_batch_size
        micro_batches = np.array_split(np.arange(self.global_size), setup.n_micro_batches)
        self.parts = [np.array_split(places, n_ranks)[rank] for places in micro_batches]  # this rank's, of each
        self.transforms = transforms_for(setup)
        by_term = {name: LOSS_TERMS[name].targets(setup) for name in model.loss_terms}
        self.targets = {name: targets for name, targets in by_term.items() if targets is not None}
        self._features: CachedFeatures | None = None

    def prepare_features(self, model: VQBeT) -> None:
        """For phase 2. Under a frozen encoder, batches then hold the features of augmented frames, and no frames."""
        if self.setup.has_frozen_encoder and model.cameras:
            self._features = CachedFeatures(self.setup, model, sum(map(len, self.parts)))
            schedule = self._features.schedule
            if (n_slow := schedule.batches_in_a_round) < (n_steps := schedule.steps_in_a_round):
                console.say(
                    f"Of every {n_steps:,} steps, the first {n_slow:,} also encode frames. The rest are faster."
                )

    def encoding_seconds(self) -> tuple[float, float]:
        return self._features.encoding_seconds() if self._features else (0, 0)

    def _draws(self, step: int, timesteps: NDArray[np.int64]) -> dict[Transform, NDArray[Any]]:
        def generators(purpose: str) -> np.random.Generator:
            return generator(self.setup.seed, purpose, step)

        return {transform: transform.draw(timesteps, generators) for transform in self.transforms}

    def _batch(self, timesteps: NDArray[np.int64], with_frames: bool, draws: dict[Transform, NDArray[Any]]) -> Batch:
        windows = self.dataset.windows(timesteps, self.setup.policy, with_frames)
        targets = {name: torch.from_numpy(own[timesteps]) for name, own in self.targets.items()}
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
            own_draws = {transform: drawn[part] for transform, drawn in draws.items()}
            batch = self._batch(timesteps[part], observes and not features, own_draws)
            batches.append(batch._replace(cached_features=features.take(samples[part])) if features else batch)
        return batches

    def to_device(self, batch: Batch) -> Batch:
        def move(tensor: Tensor) -> Tensor:
            if self.device.type == "cuda" and tensor.is_cpu:
                return tensor.pin_memory().to(self.device, non_blocking=True)
            return tensor.to(self.device)

        moved: Batch = tree_map_only(Tensor, move, batch)
        return moved

    def latest(self, most: int) -> Iterator[tuple[int, NDArray[np.int64], list[Tensor] | None]]:
        """This rank's share of a sample of the training rows, in numbered groups, with any cached features."""
        timesteps = self.timesteps[:: len(self.timesteps) // most + 1]
        for place in np.concatenate(self.parts).tolist():
            if features := self._features:
                samples = features.schedule.of_last_round(place)[: max(1, most // self.global_size)]
                yield place, features.schedule.timesteps[samples], features.take(samples)
            elif len(own := timesteps[place :: self.global_size]):
                yield place, own, None

    def same_on_every_rank(self, step: int, size: int, observes: bool = False) -> Batch:
        timesteps = generator(self.setup.seed, "shared", step).choice(
            self.timesteps, size, replace=size > len(self.timesteps)
        )
        return self.to_device(self._batch(timesteps, observes, self._draws(step, timesteps) if observes else {}))

    def stream(self, steps: range, n_samples_before: int, observes: bool) -> Iterator[list[Batch]]:
        """The micro-batches of each step, on the device. For a GPU, the next step's are gathered meanwhile."""

        def prepare(step: int) -> list[Batch]:
            with as_current(self.device):
                batches = self.gather(step, n_samples_before + (step - steps.start) * self.global_size, observes)
                return list(map(self.to_device, batches))

        # A CPU has no core to spare, and MPS cannot encode images beside an update.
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
