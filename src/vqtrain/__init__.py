"""Train VQ-BeT robot policies from demonstrations."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vqtrain.config.commands import TrainConfig
    from vqtrain.config.features import InputSize
    from vqtrain.control.policy import Policy
    from vqtrain.control.tokenizer import Tokenizer
    from vqtrain.evaluation.chunks import load_chunks
    from vqtrain.evaluation.command import evaluate
    from vqtrain.export.command import export_policy
    from vqtrain.learning.loss_terms import LossTerm, register_loss_term
    from vqtrain.learning.transforms import Transform, register_transform
    from vqtrain.policy.encoder import Encoder
    from vqtrain.policy.encoders import register_encoder
    from vqtrain.policy.heads import ActionHead, register_action_head
    from vqtrain.training.callbacks import Callback
    from vqtrain.training.check import check_dataset
    from vqtrain.training.compare import compare
    from vqtrain.training.run import train

_MODULES = {
    "ActionHead": "policy.heads",
    "Callback": "training.callbacks",
    "Encoder": "policy.encoder",
    "InputSize": "config.features",
    "LossTerm": "learning.loss_terms",
    "Policy": "control.policy",
    "Tokenizer": "control.tokenizer",
    "TrainConfig": "config.commands",
    "Transform": "learning.transforms",
    "check_dataset": "training.check",
    "compare": "training.compare",
    "evaluate": "evaluation.command",
    "export_policy": "export.command",
    "load_chunks": "evaluation.chunks",
    "register_action_head": "policy.heads",
    "register_encoder": "policy.encoders",
    "register_loss_term": "learning.loss_terms",
    "register_transform": "learning.transforms",
    "train": "training.run",
}

__all__ = [
    "ActionHead",
    "Callback",
    "Encoder",
    "InputSize",
    "LossTerm",
    "Policy",
    "Tokenizer",
    "TrainConfig",
    "Transform",
    "check_dataset",
    "compare",
    "evaluate",
    "export_policy",
    "load_chunks",
    "register_action_head",
    "register_encoder",
    "register_loss_term",
    "register_transform",
    "train",
]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that `--help` needs no torch and a robot needs no trainer.
    if name in _MODULES:
        return getattr(importlib.import_module(f"vqtrain.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'vqtrain' has no attribute {name!r}")
