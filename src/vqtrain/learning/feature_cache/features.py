"""One rank's source of frozen features. On a cache miss, it augments and encodes the images."""

import copy
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from vqtrain.config.policy import PolicyConfig
from vqtrain.device import has_fast_cpu_bf16, one_at_a_time, use_one_thread
from vqtrain.learning.augmentation import ImageAugmenter
from vqtrain.learning.feature_cache.cache import FeatureCache, Key
from vqtrain.learning.feature_cache.prefetch import Prefetch
from vqtrain.learning.feature_cache.schedule import GROUP_SIZE, Integers, SampleSchedule
from vqtrain.learning.setup import Setup
from vqtrain.policy.encoders import encoder_named
from vqtrain.policy.model import VQBeT

# Threads that read images and launch a GPU's kernels. A launcher sets torch's own number to 1.
_GPU_FEEDERS = 4


def needs_few_images(policy: PolicyConfig) -> bool:
    """Whether images can be subsampled: only some timesteps are encoded, and each needs no earlier images."""
    return encoder_named(policy.vision_backbone).is_frozen and policy.n_frames == 1


class CachedFeatures:
    def __init__(self, setup: Setup, model: VQBeT, positions: Integers) -> None:
        """`positions` are this rank's indices in the global batch."""
        self.model = copy.deepcopy(model).eval()
        self._uses_bf16 = has_fast_cpu_bf16(model.device)
        self.dataset = setup.curriculum.split.dataset
        # Only one thread may use MPS at a time, so there it is faster to augment on the CPU.
        self.augmenter = ImageAugmenter(setup, torch.device("cpu") if model.device.type == "mps" else model.device)
        examples = [features[0] for features in self._run_encoders(self.augmenter.images([0], [0]))]
        self.schedule = SampleSchedule(setup, bytes_per_timestep=sum(map(Tensor.numel, examples)))
        self._positions = positions
        self._groups_per_round = len(positions) * self.schedule.batches_per_round // GROUP_SIZE
        self._new_cache = functools.partial(
            FeatureCache, self._groups_per_round * self.schedule.timesteps_per_group, examples
        )
        self.cache = self._new_cache()
        self._spare_cache: FeatureCache | None = None
        self._prefetch: Prefetch | None = None
        self._round = -1
        self._groups_held = 0
        self._groups_encoded = 0
        self._seconds_encoding = 0.0
        self._n_threads = torch.get_num_threads()
        # A training step is many small operations, and gains little from more cores. So half of them prefetch.
        self._n_prefetchers = self._n_threads // 2 if model.device.type == "cpu" else 0
        # Kept for the whole run, because cuDNN selects its kernels again in every new thread.
        # Augmentation is many small operations too, so one core per group is faster than all cores on one group.
        n_workers = self._n_threads if model.device.type in ("cpu", "mps") else _GPU_FEEDERS
        self._workers = ThreadPoolExecutor(n_workers, initializer=use_one_thread)

    def take(self, samples: Integers) -> list[Tensor]:
        """Each camera's features (B, F, ...), on the model's device. All samples must be from the same round."""
        if (round_ := int(samples[0]) // self.schedule.samples_per_round) != self._round:
            self._begin_round(round_)
        keys = self._keys(samples)
        is_cached = np.reshape([key in self.cache for key in keys], (len(samples), -1)).all(axis=1)
        if not is_cached.all():
            self._add(self.schedule.groups_of(samples[~is_cached]))
        if self._prefetches and not self._prefetch and self._groups_held == self._groups_per_round:
            self._start_prefetch()
        return [torch.unflatten(features, 0, (len(samples), -1)) for features in self.cache.take(keys)]

    def close(self) -> None:
        """Stops the prefetch, and gives its cores back."""
        if self._prefetch:
            self._prefetch.stop()
        torch.set_num_threads(self._n_threads)

    @property
    def _prefetches(self) -> bool:
        return self._n_prefetchers > 0 and self._round + 1 < self.schedule.n_rounds

    def _begin_round(self, round_: int) -> None:
        self.cache.clear()
        self._groups_held = 0
        if self._prefetch:
            self._prefetch.stop()
            self._spare_cache = self.cache
            self.cache = self._prefetch.cache
            self._groups_held = self._prefetch.n_groups_done
            self._prefetch = None
        self._round = round_
        # Rounding depends on the number of threads. That number depends only on the round, so a resume is exact.
        torch.set_num_threads(self._n_threads - self._n_prefetchers if self._prefetches else self._n_threads)

    def _start_prefetch(self) -> None:
        groups = self.schedule.groups_of(self.schedule.of_round(self._round + 1, self._positions))
        cache = self._spare_cache or self._new_cache()
        self._prefetch = Prefetch(self._group_keys(groups), self._encode, cache, self._workers, self._n_prefetchers)

    def encoding_seconds(self) -> tuple[float, float]:
        """The seconds that training has waited for encoding, and an estimate of those that remain."""
        n_rounds = 1 if self._n_prefetchers else self.schedule.n_rounds - self._round
        n_left = n_rounds * self._groups_per_round - self._groups_held
        return self._seconds_encoding, self._seconds_encoding * n_left / max(1, self._groups_encoded)

    def _keys(self, samples: Integers) -> list[Key]:
        """Each sample's images, oldest first."""
        newest = self.schedule.timesteps[samples, None]
        n_frames = self.model.config.n_frames
        timesteps = np.maximum(newest + np.arange(1 - n_frames, 1), self.dataset.stretch_bounds(newest)[0])
        augmentations = self.schedule.augmentations[samples].repeat(n_frames)
        return list(map(Key, timesteps.ravel().tolist(), augmentations.tolist()))

    def _group_keys(self, groups: Integers) -> list[list[Key]]:
        return [list(dict.fromkeys(self._keys(group))) for group in groups]

    def _add(self, groups: Integers) -> None:
        began = time.perf_counter()
        keys = self._group_keys(groups)
        for group_keys, features in zip(keys, self._workers.map(self._encode, keys), strict=True):
            with one_at_a_time(self.model.tokens.query):
                self.cache.put(group_keys, features)
        self._seconds_encoding += time.perf_counter() - began
        self._groups_held += len(groups)
        self._groups_encoded += len(groups)

    def _encode(self, keys: list[Key]) -> list[Tensor]:
        images = self.augmenter.images([key.timestep for key in keys], [key.augmentation for key in keys])
        return self._run_encoders(images)

    @torch.no_grad()
    def _run_encoders(self, images: list[Tensor]) -> list[Tensor]:
        # The cache keeps only 8 bits of each number, so bf16 loses nothing that matters.
        with one_at_a_time(self.model.tokens.query), torch.autocast("cpu", torch.bfloat16, enabled=self._uses_bf16):
            encoded = self.model.encode_images([stack[:, None] for stack in images])
            return [features[:, 0].float() for features in encoded]
