"""Disturbed views of the frames. The frozen network is most of an update's work, so each view is shown many times."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vqtrain import console
from vqtrain.data.scenery import find_scenes
from vqtrain.device import one_thread_each
from vqtrain.learning.disturbances import Disturbance
from vqtrain.learning.order import SampleOrder, generator
from vqtrain.learning.setup import Setup
from vqtrain.policy.model import VQBeT
from vqtrain.policy.trunk import Trunk

_SHOWINGS = 16
# A short run has time to show its views less often.
_FEWEST_VIEWS = 2000
_MOST_BYTES = 1.4e9
# Views are always encoded in the same groups, since rounding depends on a batch's size.
_GROUP, _GROUPS_BETWEEN_LOOKS = 4, 16


class Views:
    """The run's samples come in rounds. A round has as many views as fit in memory, and passes over them many times.

    A view follows from the seed and its number alone, so none need be saved.
    """

    def __init__(self, setup: Setup, order: SampleOrder, model: VQBeT, n_samples: int) -> None:
        self.setup, self.model, self.scenes = setup, model, find_scenes(setup.curriculum.split)
        n_views = max(n_samples / _SHOWINGS, min(n_samples, _FEWEST_VIEWS))
        n_places = sum(math.prod(Trunk.map_size(camera.cropped)) for camera in setup.features.cameras)
        n_rounds = math.ceil(n_views * model.config.n_frames * n_places * Trunk.n_channels * 2 / _MOST_BYTES)
        n_groups = math.ceil(n_views / n_rounds / _GROUP)
        self.views_in_a_round, self.samples_in_a_round = n_groups * _GROUP, math.ceil(n_samples / n_rounds)
        self.rows = order.take(0, n_rounds * self.views_in_a_round)  # by view
        self._order = SampleOrder(np.arange(self.views_in_a_round), setup.seed)
        # A group's number and features. The next round's group takes its slot.
        self._slots: list[tuple[int, list[Tensor]]] = [(-1, [])] * n_groups

    def numbers(self, start: int, count: int) -> NDArray[np.int64]:
        """The view that each of the samples from `start` on shows."""
        rounds, places = np.divmod(np.arange(start, start + count), self.samples_in_a_round)
        shuffled = [self._order.take(int(own[0]), len(own)) for r in np.unique(rounds) for own in [places[rounds == r]]]
        # The first pass goes in order, which spreads a later round's encoding evenly over its steps.
        within = np.where(places < self.views_in_a_round, places, np.concatenate(shuffled))
        return np.asarray((rounds * self.views_in_a_round + within) % len(self.rows))

    def of_last_round(self) -> NDArray[np.int64]:
        return np.arange(len(self.rows) - self.views_in_a_round, len(self.rows))

    def encode_ahead(self, start: int, should_stop: Callable[[], bool]) -> None:
        """Encode what is left of the round of sample `start`. Among the first steps, that would spoil their ETA."""
        groups = np.unique(self.numbers(start, -start % self.samples_in_a_round or self.samples_in_a_round) // _GROUP)
        with console.progress("Encoding views", len(groups) * _GROUP) as show:
            for first in range(0, len(groups), _GROUPS_BETWEEN_LOOKS):
                if should_stop():
                    return
                show(_GROUP * (first + len(self._encoded(groups[first : first + _GROUPS_BETWEEN_LOOKS]))))

    def take(self, numbers: NDArray[np.int64]) -> list[Tensor]:
        """Each camera's features (B, F, h, w, D), on the host."""
        groups = self._encoded(numbers // _GROUP)
        views = [[own[number % _GROUP] for own in groups[number // _GROUP]] for number in numbers.tolist()]
        return [torch.stack(own) for own in zip(*views, strict=True)]

    def _encoded(self, groups: NDArray[np.int64]) -> dict[int, list[Tensor]]:
        slots = {group: group % len(self._slots) for group in groups.tolist()}
        found = {group: self._slots[slot][1] for group, slot in slots.items() if self._slots[slot][0] == group}
        if missing := [group for group in slots if group not in found]:
            # Disturbing a frame is many small operations, so a core for each group beats all cores on one.
            with ThreadPoolExecutor(torch.get_num_threads()) as workers, one_thread_each():
                found |= zip(missing, workers.map(self._encode, missing), strict=True)
            for group in missing:
                self._slots[slots[group]] = group, found[group]
        return found

    @torch.no_grad()
    def _encode(self, group: int) -> list[Tensor]:
        seed, numbers = self.setup.seed, np.arange(group * _GROUP, (group + 1) * _GROUP)
        is_shifted = self.setup.policy.crop_is_random
        frames = self.setup.curriculum.split.dataset.windows(self.rows[numbers], self.model.config).observation.frames
        for camera, scene, stacks in zip(self.setup.features.cameras, self.scenes, frames, strict=True):
            for number, stack in zip(numbers.tolist(), stacks, strict=True):
                how = Disturbance.for_training(generator(seed, f"kinds of {camera.key}", number), is_shifted)
                how.change_stack(stack, camera, scene, functools.partial(generator, seed, camera.key, number))
        return [features.half().cpu() for features in self.model.encode_frames(frames)]
