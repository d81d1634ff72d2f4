"""A run's action tokenizer, in the dataset's units."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from vqtrain.errors import UsageError
from vqtrain.policy import tokenizer
from vqtrain.policy.normalization import ActionTargets
from vqtrain.policy.pretrained import load_weights
from vqtrain.policy_io.lookup import load_policy
from vqtrain.policy_io.native import SavedPolicy


class Tokenizer:
    """Chunks of actions to codes and back, as NumPy arrays with any leading axes. Make one with `from_pretrained`.

    If `needs_state`, a code stands for a movement from the robot's pose. Both methods then take the `state` (..., S)
    at which each chunk begins: the columns that `state_names` lists.
    """

    def __init__(self, saved: SavedPolicy) -> None:
        config = saved.config
        features = saved.features
        self.action_names = features.action_names
        self.state_names = features.state_names
        self.chunk_size = config.action_chunk_size
        self.n_layers = config.vqvae_n_layers
        self.n_codes = config.vqvae_n_embed
        self._space = features.space
        self._targets = ActionTargets(config, features)
        with torch.random.fork_rng(devices=[]):
            self._network = tokenizer.Tokenizer(config, len(self.action_names)).requires_grad_(False)
        parts = nn.ModuleDict({"targets": self._targets, "tokenizer": self._network})
        load_weights(parts, saved.weights, "The saved weights")
        self.needs_state = self._targets.any_relative

    @classmethod
    def from_pretrained(cls, path_or_hub_id: str | Path) -> "Tokenizer":
        """Load whatever `Policy.from_pretrained` does, or a run that has only finished phase 1."""
        return cls(load_policy(path_or_hub_id))

    @property
    def codebook(self) -> NDArray[np.float32]:
        """Each code's vector in the latent space, as (n_layers, n_codes, width)."""
        return self._network.quantizer.codebooks.numpy().copy()

    def encode(self, chunks: ArrayLike, state: ArrayLike | None = None) -> NDArray[np.int64]:
        """Chunks (..., chunk_size, A) to codes (..., n_layers)."""
        actions = self._space.encode(_checked(chunks, "chunks", (self.chunk_size, len(self.action_names))))
        start = self._start(state, actions.shape[:-2])
        pose = actions[..., 0, :] if state is None else self._space.pose(start.numpy(), actions[..., 0, :])
        scaled = self._targets.from_actions(torch.from_numpy(self._space.short_way(actions, pose[..., None, :])), start)
        return self._network.encode(scaled[None])[0].numpy()

    def decode(self, codes: ArrayLike, state: ArrayLike | None = None) -> NDArray[np.float32]:
        """Codes (..., n_layers) to their chunks (..., chunk_size, A), without the offsets that a policy would add."""
        numbers = _checked(codes, "codes", (self.n_layers,))
        if not np.isin(numbers, range(self.n_codes)).all():
            raise UsageError(f"Codes must be whole numbers from 0 to {self.n_codes - 1}.")
        scaled = self._network.decode(torch.from_numpy(numbers).long())
        return self._space.decode(self._targets.to_actions(scaled, self._start(state, numbers.shape[:-1])).numpy())

    def _start(self, state: ArrayLike | None, leading: tuple[int, ...]) -> Tensor:
        shape = (*leading, len(self.state_names))
        if state is None:
            if self.needs_state:
                raise UsageError(f"These codes stand for movements from the robot's pose. Pass its state, as {shape}.")
            return torch.zeros(shape)
        if (values := _checked(state, "state", shape[-1:])).shape not in (shape, shape[-1:]):
            raise UsageError(f"state has shape {values.shape}, not {shape}. Give one for each chunk, or one for all.")
        return torch.from_numpy(self._space.encode_state(values)).expand(shape)


def _checked(given: ArrayLike, name: str, ending: tuple[int, ...]) -> NDArray[np.float32]:
    values = np.asarray(given).astype(np.float32)
    if values.shape[-len(ending) :] != ending:
        raise UsageError(f"{name} has shape {values.shape}, but must end in {ending}.")
    if not np.isfinite(values).all():
        raise UsageError(f"{name} holds NaN or infinity. Give finite numbers.")
    return values
