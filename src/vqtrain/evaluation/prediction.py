"""The policy's greedy prediction, for scores and plots that must be reproducible."""

import numpy as np
import torch
from numpy.typing import NDArray

from vqtrain.observation import Observation
from vqtrain.policy.model import VQBeT


@torch.no_grad()
def greedy_chunks(model: VQBeT, observation: Observation) -> NDArray[np.float32]:
    """The chunks (B, C, A) of the likeliest codes, from the newest step on."""
    even_noise = torch.full((len(observation.state), model.config.vqvae_n_layers, model.config.vqvae_n_embed), 0.5)
    return model.predict_chunk(observation, even_noise).cpu().numpy()
