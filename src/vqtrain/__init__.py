"""Train VQ-BeT robot policies from LeRobot datasets."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vqtrain.config.commands import TrainConfig
    from vqtrain.policy.runtime import Policy
    from vqtrain.training.run import train

__all__ = ["Policy", "TrainConfig", "train"]

_HOMES = {"Policy": "policy.runtime", "TrainConfig": "config.commands", "train": "training.run"}


def __getattr__(name: str) -> Any:
    # Lazily, so that `--help` needs no torch and a robot needs no trainer.
    if name in _HOMES:
        return getattr(importlib.import_module(f"vqtrain.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'vqtrain' has no attribute {name!r}")
