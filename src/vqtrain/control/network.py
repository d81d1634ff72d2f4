"""Adapts the PyTorch model to the NumPy interface that a `Runner` uses."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vqtrain.device import one_at_a_time
from vqtrain.policy.model import VQBeT
from vqtrain.runtime.prediction import Prediction


class TorchNetwork:
    def __init__(self, model: VQBeT) -> None:
        self.model = model

    @torch.no_grad()
    def encode(self, images: list[NDArray[np.uint8]]) -> list[Tensor]:
        with one_at_a_time(self.model.tokens.query):
            return self.model.encode_images([torch.from_numpy(stack)[:, None] for stack in images])

    @torch.no_grad()
    def predict(
        self,
        states: NDArray[np.float32],
        steps: list[list[Tensor]],
        tasks: NDArray[np.int64],
        history: NDArray[np.float32],
        noise: NDArray[np.float32],
    ) -> Prediction:
        state, task, past, drawn = map(torch.from_numpy, (states, tasks, history, noise))
        with one_at_a_time(self.model.tokens.query):
            encoded = [torch.cat(camera, dim=1) for camera in zip(*steps, strict=True)]
            parts = self.model.plan(state, encoded, task, past, drawn)
            return Prediction(*(part.cpu().numpy() for part in parts))
