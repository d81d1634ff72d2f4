"""The `Policy` that a robot runs."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vqtrain.control.inputs import Tick, read_observation
from vqtrain.device import choose_device
from vqtrain.errors import RunError, UsageError
from vqtrain.observation import Observation
from vqtrain.policy.model import VQBeT
from vqtrain.policy.weights import load_model


def _store_by_columns(module: nn.Module) -> None:
    """Store linear layers' weights column by column, which a CPU multiplies faster when there are few tokens."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = layer.weight.data.T.contiguous().T


class Policy:
    """A trained policy: raw observations in, actions in the dataset's units out. Make one with `from_pretrained`."""

    def __init__(self, model: VQBeT, clip_actions: bool = False) -> None:
        self._model, self._clip_actions = model, clip_actions
        self.reset()

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_id: str | Path,
        device: str | torch.device | None = "auto",
        *,
        temperature: float | None = None,
        n_action_steps: int | None = None,
        n_skipped_actions: int | None = None,
        clip_actions: bool = False,
    ) -> "Policy":
        """Load a run, a checkpoint, a policy folder or a Hub id, of vqtrain's or LeRobot's making.

        `temperature=0` makes the policy greedy, and `clip_actions` holds actions to the range seen in training.
        """
        chosen = choose_device(str(device or "auto")).device
        model = load_model(
            path_or_hub_id,
            bet_softmax_temperature=temperature,
            n_action_steps=n_action_steps,
            n_skipped_actions=n_skipped_actions,
        ).to(chosen)
        if chosen.type == "cpu":
            _store_by_columns(model.transformer)
        return cls(model, clip_actions)

    def reset(self, seed: int | None = None) -> None:
        """Start an episode. With a seed the actions repeat; a batch's element i takes `seed + i`."""
        self._seed = seed
        self._generators: list[np.random.Generator] = []
        self._states: deque[Tensor] = deque(maxlen=self._model.config.n_obs_steps)
        self._camera_features: deque[list[Tensor]] = deque(maxlen=self._model.config.n_frames)
        self._plan: deque[Tensor] = deque()

    @torch.no_grad()
    def select_action(self, observation: Mapping[str, Any]) -> Any:
        """The action for this tick: (A,) for one observation, (B, A) for a batch.

        It is a tensor if the observation holds tensors, and a NumPy array otherwise.
        """
        features = self._model.features
        checked = read_observation(observation, features)
        self._remember(checked)
        if not self._plan:
            self._plan.extend(self._make_plan().unbind(dim=1))
        action = self._plan.popleft()
        action = (action if checked.is_batch else action[0]).clone()
        given = observation[features.input_keys[0]]
        return action.to(given.device) if isinstance(given, Tensor) else action.numpy()

    def _remember(self, observation: Tick) -> None:
        model, batch_size = self._model, len(observation.state)
        if not self._generators:
            seeds = [None if self._seed is None else self._seed + index for index in range(batch_size)]
            self._generators = [np.random.default_rng(seed) for seed in seeds]
        if batch_size != len(self._generators):
            raise UsageError(f"The batch went from {len(self._generators)} to {batch_size}. Call reset() in between.")

        # An episode's first observation stands in for those before it.
        self._states.extend([observation.state] * (1 if self._states else model.config.n_obs_steps))
        # Each frame is encoded once, as it arrives, and only if the next plan will see it.
        if len(self._plan) < model.config.n_frames:
            encoded = model.encode_frames([stack.cpu()[:, None] for stack in observation.frames])
            self._camera_features.extend([encoded] * (1 if self._camera_features else model.config.n_frames))

    def _make_plan(self) -> Tensor:
        model, config = self._model, self._model.config
        shape = (config.vqvae_n_layers, config.vqvae_n_embed)
        noise = np.stack([generator.random(shape, dtype=np.float32) for generator in self._generators])
        encoded = [torch.cat(steps, dim=1) for steps in zip(*self._camera_features, strict=True)]
        observation = Observation(torch.stack(list(self._states), dim=1), [], encoded)
        chunk = model.predict_chunk(observation, torch.from_numpy(noise))
        if not chunk.isfinite().all():
            raise RunError("The policy computed a non-finite action. Its weights are damaged: use another checkpoint.")
        if self._clip_actions:
            chunk = model.targets.clip(chunk)
        return chunk.narrow(1, config.n_skipped_actions, config.n_executed_actions).cpu()
