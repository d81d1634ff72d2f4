"""Lets LeRobot run any vqtrain policy: `--discover_packages_path=vqtrain.export.lerobot_plugin`.

LeRobot finds the policy class by the config class's name, in the same module.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.pretrained import PreTrainedPolicy
from torch import Tensor

from vqtrain.control.policy import Policy
from vqtrain.export.lerobot_plugin.real_time import RealTimeQueue
from vqtrain.formats.lerobot_export import PLUGIN_TYPE


def _only_runs(*arguments: Any, **options: Any) -> NoReturn:
    raise NotImplementedError("vqtrain's plugin only runs a policy. To train it, use vqtrain --policy.path.")


@dataclass
class VQTrainConfig(PreTrainedConfig):  # type: ignore[misc]
    clip_actions: bool = False  # stored in exports of formats 1 and 2; the range guard does its work
    n_action_steps: int | None = None  # unset: as exported
    goal: str | None = None  # an .npz file with one observation's goal.KEY arrays, which LeRobot has no way to pass
    action_feature_names: list[str] | None = None  # LeRobot warns if the robot's differ

    observation_delta_indices = action_delta_indices = reward_delta_indices = None
    get_optimizer_preset = get_scheduler_preset = _only_runs

    def validate_features(self) -> None:
        """`Policy` checks each observation itself."""


PreTrainedConfig.register_subclass(PLUGIN_TYPE, VQTrainConfig)


class VQTrainPolicy(PreTrainedPolicy):  # type: ignore[misc]
    config_class = VQTrainConfig
    name = PLUGIN_TYPE

    forward = get_optim_params = _only_runs

    def __init__(self, config: VQTrainConfig, policy: Policy | None = None, **unused: Any) -> None:
        super().__init__(config)
        self._policy = policy or _only_runs()
        self.model = self._policy._model  # As a submodule, it follows `.to(device)`.
        self._goal = dict(np.load(config.goal)) if config.goal else {}
        self._queue = RealTimeQueue(self._policy, self.model.config.n_executed_actions)
        self.reset()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: Any = None, revision: str | None = None, **unused: Any
    ) -> "VQTrainPolicy":
        name = str(pretrained_name_or_path)
        config = config or PreTrainedConfig.from_pretrained(name, revision=revision)
        name += f"@{revision}" if revision else ""
        return cls(config, Policy.from_pretrained(name, config.device, n_action_steps=config.n_action_steps)).eval()  # type: ignore[no-any-return]

    def reset(self) -> None:
        # From torch's generator, so that LeRobot's --seed decides the codes.
        self._policy.reset(seed=int(torch.randint(2**31, ())))
        self._queue.reset()

    def select_action(self, batch: dict[str, Tensor], **unused: Any) -> Tensor:
        action: Tensor = self._policy.select_action(self._with_goal(batch))
        return action

    def supports_rtc(self) -> bool:
        return True

    def predict_action_chunk(
        self,
        batch: dict[str, Tensor],
        inference_delay: int | None = None,
        prev_chunk_left_over: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        if inference_delay is not None:
            return self._queue.refill(self._with_goal(batch), prev_chunk_left_over)
        chunk: Tensor = self._policy.predict_action_chunk(self._with_goal(batch))
        return chunk

    def _with_goal(self, batch: dict[str, Any]) -> dict[str, Any]:
        size = len(batch.get(self.model.features.input_keys[0], [0]))
        return {key: np.stack([value] * size) for key, value in self._goal.items()} | batch
