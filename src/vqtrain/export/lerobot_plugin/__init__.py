"""Lets LeRobot run any vqtrain policy: `--discover_packages_path=vqtrain.export.lerobot_plugin`.

LeRobot finds the policy class by the config class's name, in the same module.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.utils.utils import log_say
from torch import Tensor

from vqtrain import console
from vqtrain.control.policy import Policy
from vqtrain.export.lerobot_plugin.real_time import RealTimeQueue
from vqtrain.export.lerobot_plugin.remote import RemoteQueue
from vqtrain.policy_io.lerobot_export import PLUGIN_TYPE


def _only_runs(*arguments: Any, **options: Any) -> NoReturn:
    raise NotImplementedError("vqtrain's plugin only runs a policy. To train it, use vqtrain --policy.path.")


@dataclass
class VQTrainConfig(PreTrainedConfig):  # type: ignore[misc]
    clip_actions: bool = False  # stored in exports of formats 1 and 2; replaced by the range guard
    n_action_steps: int | None = None  # unset: as exported
    chunk_size: int | None = None  # set from the policy
    force: bool = False  # act on input that would be refused
    hold_still: bool | None = None  # unset: when finished; true: also when lost
    limit_rate: bool = True  # wait if the loop runs faster than the recordings
    record: str | None = None  # a folder in which to save each episode
    speak: bool = True  # say aloud when the policy is finished or lost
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
        self._queue = RealTimeQueue(self._policy)
        self._remote = RemoteQueue(self._policy, self._queue.fps)
        self._is_served = False
        # The policy keeps its own history, so LeRobot does not need to pass one.
        config.chunk_size = self._queue.size
        config.n_action_steps = self._policy.spec["n_action_steps"]
        config.n_obs_steps = 1
        self.reset()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: Any = None, revision: str | None = None, **unused: Any
    ) -> "VQTrainPolicy":
        name = str(pretrained_name_or_path)
        config = config or PreTrainedConfig.from_pretrained(name, revision=revision)
        name += f"@{revision}" if revision else ""
        options = {
            key: getattr(config, key) for key in ("n_action_steps", "force", "hold_still", "limit_rate", "record")
        }
        return cls(config, Policy.from_pretrained(name, config.device, **options)).eval()  # type: ignore[no-any-return]

    def reset(self) -> None:
        # From torch's generator, so that LeRobot's --seed decides the codes.
        self._policy.reset(seed=int(torch.randint(2**31, ())))
        if self._policy._pacer:
            self._policy._pacer.reset(may_be_simulated=False)  # LeRobot's loops may spin while they wait.
        self._queue.reset()
        self._remote.reset()
        self._said = ""

    def drop_queued_actions(self) -> None:
        """LeRobot calls this when the task changes, or when its client has dropped what it had queued."""
        self._policy._runner.drop_queue()
        self._queue.reset()
        self._remote.reset()

    def chunk_inference_spec(self) -> Any:
        """LeRobot asks for this before it takes chunks for a client."""
        self._is_served = True
        return super().chunk_inference_spec()

    def _announce(self) -> None:
        status = self._policy.status
        text = ""
        if status.is_finished:
            text = "Finished."
        elif status.is_lost:
            text = "I am lost."
        if text and text != self._said:
            console.say(f"{text} {status.reason}")
            with contextlib.suppress(OSError, RuntimeError):  # The computer may have no text-to-speech.
                log_say(text, self.config.speak)
            self._said = text

    def select_action(self, batch: dict[str, Tensor], **unused: Any) -> Tensor:
        action: Tensor = self._policy.select_action(self._with_goal(batch))
        self._announce()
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
        batch = self._with_goal(batch)
        if self._is_warm_up(batch):
            return torch.zeros(1, self._queue.size, len(self._policy.action_names))
        if inference_delay is not None:
            chunk = self._queue.refill(batch, prev_chunk_left_over)
        elif self._is_served:
            chunk = self._remote.refill(batch)
        else:
            chunk = self._policy.predict_action_chunk(batch)
        self._announce()
        return chunk

    def _is_warm_up(self, batch: dict[str, Any]) -> bool:
        """LeRobot's server tries a policy on zeros before any client connects, and throws the answer away."""
        inputs = self.model.features.without_goals.input_keys
        return batch.get("task") == ["warmup"] and not any(batch[key].any() for key in inputs)

    def _with_goal(self, batch: dict[str, Any]) -> dict[str, Any]:
        size = len(batch.get(self.model.features.input_keys[0], [0]))
        return {key: np.stack([value] * size) for key, value in self._goal.items()} | batch
