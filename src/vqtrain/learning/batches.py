"""Each update's micro-batches, as a function of the seed and the position in the run."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vqtrain import console
from vqtrain.device import free_memory
from vqtrain.learning.order import SampleOrder, generator
from vqtrain.learning.outlines import Outlines
from vqtrain.learning.pushes import Pushes
from vqtrain.learning.setup import Setup
from vqtrain.learning.views import Views
from vqtrain.policy.encoders import encoder_named
from vqtrain.policy.losses import Batch
from vqtrain.policy.model import VQBeT

# This share of the samples goes without its task, which gives a fine-tune's new tasks a vector to start from.
_TASK_DROPOUT = 0.1
_ROWS_IN_A_COPY = 256


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A batch, or any part of one, with `change` applied to each of its tensors."""
    if isinstance(value, tuple | list):
        parts = [map_tensors(part, change) for part in value]
        return parts if isinstance(value, list) else type(value)(*parts)
    return None if value is None else change(value)


class Batches:
    """Draws for the global batch and then takes this rank's slices, so that the number of ranks changes nothing."""

    def __init__(self, setup: Setup, device: torch.device, rank: int, n_ranks: int) -> None:
        policy, split, self.takes_task = setup.policy, setup.curriculum.split, setup.features.takes_task
        self.setup, self.dataset, self.rows, self.device = setup, split.dataset, split.training_rows, device
        self.order = SampleOrder(setup.curriculum.epoch(), setup.seed)
        self.global_size, self.is_frozen = setup.global_batch_size, encoder_named(policy.vision_backbone).is_frozen
        micro_batches = np.array_split(np.arange(self.global_size), setup.n_micro_batches)
        self.parts = [np.array_split(places, n_ranks)[rank] for places in micro_batches]  # this rank's, of each
        deviations = self.dataset.state[self.rows].std(axis=0, dtype="f8")
        is_goal = np.arange(len(deviations)) >= self.dataset.present_state.shape[1]
        self.noise_scale = (np.maximum(policy.state_noise, policy.goal_noise * is_goal) * deviations).astype("f4")
        self.pushes = Pushes(setup, deviations)
        has_outlines = policy.outline_loss_weight and self.dataset.cameras
        self.outlines = Outlines(setup.curriculum, self.takes_task) if has_outlines else None
        self._kept_frames: list[Tensor] = []  # per camera, (rows, H, W, 3) on the device
        self._views: Views | None = None

    def prepare_frames(self, model: VQBeT) -> None:
        """For phase 2. Under a frozen encoder, batches then hold its features of disturbed views, and no frames."""
        if self.is_frozen and model.cameras:
            if self.setup.frames_on_device:
                console.warn("--frames_on_device is ignored: the frozen encoder's batches hold no frames.")
            self._views = Views(self.setup, model, np.concatenate(self.parts))
            if (n_slow := self._views.turns_in_a_round) < (n_steps := self._views.steps_in_a_round):
                console.say(
                    f"Of every {n_steps:,} steps, the first {n_slow:,} also encode frames. The rest are faster."
                )
        elif self.setup.frames_on_device:
            self._keep_frames_on_device()

    def encoding_seconds(self) -> tuple[float, float]:
        return self._views.encoding_seconds() if self._views else (0, 0)

    def _keep_frames_on_device(self) -> None:
        """From now on, a batch on the host has its frames' rows in their place, and the device gathers them."""
        dataset, n_rows = self.dataset, len(self.dataset.actions)
        needed = n_rows * sum(3 * math.prod(camera.resized) for camera in dataset.cameras)
        # The other half is for the update.
        if needed > (room := free_memory(self.device) / 2):
            console.warn(
                f"--frames_on_device is ignored: the frames take {console.size_in_words(needed)}, and {self.device} "
                f"has room for {console.size_in_words(room)} of them."
            )
            return
        self._kept_frames = [
            torch.empty(n_rows, *camera.resized, 3, dtype=torch.uint8, device=self.device) for camera in dataset.cameras
        ]
        for rows in np.array_split(np.arange(n_rows), n_rows // _ROWS_IN_A_COPY + 1):
            for kept, frames in zip(self._kept_frames, dataset.frames_at(rows), strict=True):
                kept[rows[0] : rows[-1] + 1] = torch.from_numpy(frames)

    def _for_phase_2(self, step: int, rows: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        setup, policy, size = self.setup, self.setup.policy, len(rows)
        cameras = self.dataset.cameras
        draws: dict[str, NDArray[Any]] = {"outline": self.outlines.at(rows)} if self.outlines else {}

        def source(purpose: str) -> np.random.Generator:
            return generator(setup.seed, purpose, step)

        if policy.state_noise or self.noise_scale.any():
            shape = (size, policy.n_obs_steps, len(self.noise_scale))
            draws["state_noise"] = source("state").standard_normal(shape, np.float32) * self.noise_scale
        if policy.state_push:
            draws["state_noise"] = draws.get("state_noise", 0) + self.pushes.draw(rows, source("push"))[:, None]
        if cameras and policy.crop_is_random and not self.is_frozen:
            margins = np.array([np.subtract(camera.resized, camera.cropped) for camera in cameras])
            draws["crop_corners"] = source("crop").integers(margins + 1, size=(size, *margins.shape))
        if cameras and setup.varies_colours and not self.is_frozen:
            draws["colour_draws"] = source("colour").random((size, len(cameras), 6), np.float32)
        if any(self.is_frozen or camera.mount == "fixed" for camera in cameras):
            points = (size, len(cameras), policy.n_frames, 2 * policy.spatial_softmax_num_keypoints)
            draws["keypoint_noise"] = source("keypoints").standard_normal(points, np.float32) * policy.state_noise
        if self.takes_task:
            draws["has_task"] = source("task").random(size) >= _TASK_DROPOUT
        if not policy.teacher_forcing:
            codes = (size, len(policy.query_steps), policy.vqvae_n_layers, policy.vqvae_n_embed)
            draws["code_noise"] = source("codes").random(codes, np.float32)
        return draws

    def _batch(self, rows: NDArray[np.int64], with_frames: bool, draws: dict[str, NDArray[Any]]) -> Batch:
        drawn = {name: torch.from_numpy(values) for name, values in draws.items()}
        read = (lambda shown: [shown] * len(self._kept_frames)) if self._kept_frames else None
        observation, actions, is_padding = self.dataset.windows(rows, self.setup.policy, with_frames, read)
        if "has_task" in drawn and observation.task is not None:
            observation = observation._replace(task=observation.task * drawn.pop("has_task"))
        if self.setup.policy.state_push and "state_noise" in draws:
            actions += torch.from_numpy(draws["state_noise"][:, -1:] @ self.pushes.recovery_gains)
        return Batch(observation, actions, is_padding, views=None, **drawn)

    def on_host(self, step: int, n_samples_before: int, observes: bool) -> list[Batch]:
        """Without `observes`, no frame is read and nothing is augmented."""
        if views := self._views:
            rows = views.rows[shown := views.numbers(step)]
        else:
            rows = self.order.take(n_samples_before, self.global_size)
        draws, batches = self._for_phase_2(step, rows) if observes else {}, []
        for part in self.parts:
            batch = self._batch(rows[part], observes and not views, {n: values[part] for n, values in draws.items()})
            batches.append(batch._replace(views=views.take(shown[part])) if views else batch)
        return batches

    def to_device(self, batch: Batch) -> Batch:
        is_cuda = self.device.type == "cuda"
        moved: Batch = map_tensors(
            batch, lambda t: (t.pin_memory() if is_cuda else t).to(self.device, non_blocking=is_cuda)
        )
        if self._kept_frames:
            frames = [kept[rows] for kept, rows in zip(self._kept_frames, moved.observation.frames, strict=False)]
            return moved._replace(observation=moved.observation._replace(frames=frames))
        return moved

    def latest(self, most: int) -> Iterator[tuple[int, NDArray[np.int64], list[Tensor] | None]]:
        """This rank's share of a sample of the training rows, in numbered groups, with their views if it has those."""
        rows = self.rows[:: len(self.rows) // most + 1]
        for lane in np.concatenate(self.parts).tolist():
            if views := self._views:
                numbers = views.of_last_round(lane)[: max(1, most // self.global_size)]
                yield lane, views.rows[numbers], views.take(numbers)
            elif len(own := rows[lane :: self.global_size]):
                yield lane, own, None

    def same_on_every_rank(self, step: int, size: int, observes: bool = False) -> Batch:
        rows = generator(self.setup.seed, "shared", step).choice(self.rows, size, replace=size > len(self.rows))
        return self.to_device(self._batch(rows, observes, self._for_phase_2(step, rows) if observes else {}))

    def stream(self, steps: range, n_samples_before: int, observes: bool) -> Iterator[list[Batch]]:
        """The micro-batches of each step, on the device. For a GPU, the next step's are gathered meanwhile."""

        def gather(step: int) -> list[Batch]:
            return self.on_host(step, n_samples_before + (step - steps.start) * self.global_size, observes)

        if self.device.type == "cpu" or not steps:
            yield from (list(map(self.to_device, gather(step))) for step in steps)
        elif self.device.type == "cuda":
            yield from self._copied_aside(gather, steps)
        else:
            yield from (list(map(self.to_device, batches)) for batches in one_ahead(gather, steps))

    def _copied_aside(self, gather: Callable[[int], list[Batch]], steps: range) -> Iterator[list[Batch]]:
        """Copies on a stream of their own, so that they overlap the previous step's kernels."""
        copying = torch.cuda.Stream(self.device)

        def copy(step: int) -> tuple[list[Batch], Any]:
            with torch.cuda.device(self.device), torch.cuda.stream(copying):
                return list(map(self.to_device, gather(step))), copying.record_event()

        for batches, copied in one_ahead(copy, steps):
            computing = torch.cuda.current_stream(self.device)
            computing.wait_event(copied)
            for batch in batches:
                map_tensors(batch, lambda tensor: tensor.record_stream(computing))  # noqa: B023
            yield batches


def one_ahead(make: Callable[[int], Any], steps: range) -> Iterator[Any]:
    with ThreadPoolExecutor(1) as worker:
        upcoming = worker.submit(make, steps.start)
        for step in steps:
            current = upcoming.result()
            if step + 1 in steps:
                upcoming = worker.submit(make, step + 1)
            yield current
