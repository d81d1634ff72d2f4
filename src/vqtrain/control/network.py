"""The PyTorch model, behind the arrays that a `Runner` speaks."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.observation import Observation
from vqtrain.policy.model import VQBeT
from vqtrain.portable.guards import Actions


class TorchNetwork:
    def __init__(self, model: VQBeT) -> None:
        self.model = model

    @torch.no_grad()
    def encode(self, frames: list[NDArray[np.uint8]]) -> list[Tensor]:
        return self.model.encode_frames([torch.from_numpy(stack)[:, None] for stack in frames])

    @torch.no_grad()
    def predict(
        self,
        states: NDArray[np.float32],
        steps: list[list[Tensor]],
        tasks: NDArray[np.int64],
        noise: NDArray[np.float32],
    ) -> Actions:
        encoded, task = [torch.cat(camera, dim=1) for camera in zip(*steps, strict=True)], torch.from_numpy(tasks)
        observation = Observation(torch.from_numpy(states), [], self.model.camera_features(encoded, task), task)
        chunk = self.model.predict_chunk(observation, torch.from_numpy(noise))
        return chunk[:, self.model.config.n_skipped_actions :].cpu().numpy()
