"""Disturbed views of the frames. The frozen network is most of an update's work, so each view is shown many times."""

import copy
import functools
import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.config.policy import PolicyConfig
from vqtrain.data.scenery import find_scenes
from vqtrain.device import one_thread_each
from vqtrain.learning.disturbances import Disturbance
from vqtrain.learning.order import SampleOrder, generator
from vqtrain.learning.setup import Setup
from vqtrain.policy.encoders import encoder_named
from vqtrain.policy.model import VQBeT

_SHOWINGS = 16
# A short run has time to show its views less often.
_FEWEST_VIEWS = 2000
_MOST_BYTES = 6e8
# Views are always encoded in the same groups, since rounding depends on a batch's size.
_GROUP = 4


def needs_few_frames(policy: PolicyConfig) -> bool:
    """Views are of a sample of the rows anyway, and a policy that sees one frame needs none of its neighbours."""
    return encoder_named(policy.vision_backbone).is_frozen and policy.n_frames == 1


class _Shelf:
    """One camera's encoded views, in a byte for each number: 127 stands for its view's and channel's largest."""

    def __init__(self, n_slots: int, like: Tensor) -> None:
        self.codes = torch.empty(n_slots, *like.shape, dtype=torch.int8)
        self.scales = torch.empty(n_slots, *[1] * (like.ndim - 1), like.shape[-1])

    def put(self, slots: Tensor, views: Tensor) -> None:
        scales = views.abs().amax(dim=tuple(range(1, views.ndim - 1)), keepdim=True).clamp(min=1e-20) / 127
        self.codes[slots], self.scales[slots] = (views / scales).round_().char(), scales

    def take(self, slots: Tensor) -> Tensor:
        return self.codes.index_select(0, slots).float().mul_(self.scales[slots])


class Views:
    """Each place in the global batch is a lane with views of its own, so a rank encodes and holds only its lanes'.

    The steps come in rounds. A round has as many views as fit in memory, and passes over them many times. A view's
    number is its turn times the number of lanes, plus its lane. It follows from that and the seed, so none is saved.
    """

    def __init__(self, setup: Setup, model: VQBeT, own_lanes: NDArray[np.int64]) -> None:
        self.setup, self.model, self.scenes = setup, copy.deepcopy(model).eval(), find_scenes(setup.curriculum.split)
        self.dataset, self.n_lanes, n_steps = (
            setup.curriculum.split.dataset,
            setup.global_batch_size,
            len(setup.transformer_steps),
        )
        examples = [
            own[0] for own in self._encoded(self.dataset.windows(np.arange(1), model.config).observation.frames)
        ]
        n_turns = max(n_steps / _SHOWINGS, min(n_steps, _FEWEST_VIEWS / self.n_lanes))
        n_rounds = math.ceil(n_turns * self.n_lanes * sum(map(Tensor.numel, examples)) / _MOST_BYTES)
        self.turns_in_a_round = _GROUP * math.ceil(n_turns / n_rounds / _GROUP)
        self.steps_in_a_round = math.ceil(n_steps / n_rounds)
        order = SampleOrder(self.dataset.with_own_frames(setup.curriculum.epoch()), setup.seed)
        self.rows = order.take(0, n_rounds * self.turns_in_a_round * self.n_lanes)  # by view
        self._first_slots = np.zeros(self.n_lanes, int)
        self._first_slots[own_lanes] = self.turns_in_a_round * np.arange(len(own_lanes))
        self._held = np.full(self.turns_in_a_round * len(own_lanes), -1)  # by slot, its view
        self._shelves = [_Shelf(len(self._held), example) for example in examples]
        self._turns_of_pass = functools.lru_cache(maxsize=1)(self._shuffled_turns)
        self._seconds_encoding, self._n_encoded = 0.0, 0
        # Kept for the whole run, since cuDNN chooses its kernels anew in every new thread.
        self._workers = ThreadPoolExecutor(torch.get_num_threads())

    def _shuffled_turns(self, round_: int, pass_: int) -> NDArray[np.int64]:
        """(steps, lanes). The first pass goes in order, which spreads the encoding evenly over its steps."""
        turns = np.arange(self.turns_in_a_round)[:, None].repeat(self.n_lanes, axis=1)
        return generator(self.setup.seed, "views", round_, pass_).permuted(turns, axis=0) if pass_ else turns

    def numbers(self, step: int) -> NDArray[np.int64]:
        """The view that each lane shows."""
        round_, done = divmod(step - self.setup.transformer_steps.start, self.steps_in_a_round)
        pass_, place = divmod(done, self.turns_in_a_round)
        turns = round_ * self.turns_in_a_round + self._turns_of_pass(round_, pass_)[place]
        return np.asarray(turns * self.n_lanes + np.arange(self.n_lanes))

    def of_last_round(self, lane: int) -> NDArray[np.int64]:
        return np.arange(lane, len(self.rows), self.n_lanes)[-self.turns_in_a_round :]

    def take(self, numbers: NDArray[np.int64]) -> list[Tensor]:
        """Each camera's features (B, F, ...), on the host."""
        slots = self._slots(numbers)
        if len(missing := numbers[self._held[slots] != numbers]):
            firsts = np.unique(missing - missing // self.n_lanes % _GROUP * self.n_lanes)
            began = time.monotonic()
            # Disturbing a frame is many small operations, so a core for each group beats all cores on one.
            with one_thread_each():
                list(self._workers.map(self._encode, firsts[:, None] + self.n_lanes * np.arange(_GROUP)))
            self._seconds_encoding += time.monotonic() - began
            self._n_encoded += _GROUP * len(firsts)
        return [shelf.take(torch.from_numpy(slots)) for shelf in self._shelves]

    def encoding_seconds(self) -> tuple[float, float]:
        """Those spent, and those that the rest of the views will take at that pace."""
        n_in_a_round = self.turns_in_a_round * self.n_lanes
        rounds = self._held // n_in_a_round  # by slot
        n_left = (len(self.rows) // n_in_a_round - 1 - rounds.clip(min=rounds.max() - 1)).sum()
        return self._seconds_encoding, self._seconds_encoding * int(n_left) / max(1, self._n_encoded)

    def _slots(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        turns, lanes = np.divmod(numbers, self.n_lanes)
        return np.asarray(self._first_slots[lanes] + turns % self.turns_in_a_round)

    def _encode(self, numbers: NDArray[np.int64]) -> None:
        seed, is_shifted, slots = self.setup.seed, self.setup.policy.crop_is_random, self._slots(numbers)
        frames = self.dataset.windows(self.rows[numbers], self.model.config).observation.frames
        for camera, scene, stacks in zip(self.setup.features.cameras, self.scenes, frames, strict=True):
            for number, stack in zip(numbers.tolist(), stacks, strict=True):
                how = Disturbance.for_training(generator(seed, f"kinds of {camera.key}", number), is_shifted)
                how.change_stack(stack, camera, scene, functools.partial(generator, seed, camera.key, number))
        for shelf, views in zip(self._shelves, self._encoded(frames), strict=True):
            shelf.put(torch.from_numpy(slots), views)
        self._held[slots] = numbers

    @torch.no_grad()
    def _encoded(self, frames: list[Tensor]) -> list[Tensor]:
        return [views.float().cpu() for views in self.model.encode_frames(frames)]
