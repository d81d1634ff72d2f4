"""Train VQ-BeT robot policies from LeRobot datasets."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vqtrain.config.commands import TrainConfig
    from vqtrain.config.features import InputSize
    from vqtrain.control.policy import Policy
    from vqtrain.control.tokenizer import Tokenizer
    from vqtrain.evaluation.command import evaluate
    from vqtrain.export.command import export_policy
    from vqtrain.policy.encoder import Encoder
    from vqtrain.policy.encoders import register_encoder
    from vqtrain.training.check import check_dataset
    from vqtrain.training.compare import compare
    from vqtrain.training.run import train

__all__ = [
    "Encoder",
    "InputSize",
    "Policy",
    "Tokenizer",
    "TrainConfig",
    "check_dataset",
    "compare",
    "evaluate",
    "export_policy",
    "register_encoder",
    "train",
]

_HOMES = {
    "Encoder": "policy.encoder",
    "InputSize": "config.features",
    "Policy": "control.policy",
    "Tokenizer": "control.tokenizer",
    "TrainConfig": "config.commands",
    "check_dataset": "training.check",
    "compare": "training.compare",
    "evaluate": "evaluation.command",
    "export_policy": "export.command",
    "register_encoder": "policy.encoders",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    # Lazily, so that `--help` needs no torch and a robot needs no trainer.
    if name in _HOMES:
        return getattr(importlib.import_module(f"vqtrain.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'vqtrain' has no attribute {name!r}")
