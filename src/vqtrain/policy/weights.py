"""Putting stored weights into a model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vqtrain.errors import UsageError
from vqtrain.policy.frozen import hidden_width
from vqtrain.policy.model import VQBeT
from vqtrain.policy.normalization import StateInput
from vqtrain.policy.pretrained import load_weights
from vqtrain.policy.status_table import StatusTable
from vqtrain.policy_io.lookup import load_policy
from vqtrain.policy_io.native import SavedPolicy


def restore(saved: SavedPolicy) -> VQBeT:
    # Building the model draws initial weights, which must not change the caller's random state.
    with torch.random.fork_rng(devices=[]):
        model = VQBeT(saved.config, saved.features)
    if "status_table.keys" in saved.weights:
        model.status_table = StatusTable(*saved.weights["status_table.keys"].shape)
    # Before format 4 a task had no gains on the state, which is the same as gains of zero.
    neutral = {"task.state_gains": model.task.state_gains.detach()} if model.task else {}
    load_weights(model, neutral | saved.weights, "The saved weights")
    return model


def with_tasks_added(saved: SavedPolicy) -> SavedPolicy:
    """Adds weights for the tasks that the saved weights lack. A new task starts as a copy of "no task"."""
    widths = {"task.vectors": saved.config.gpt_input_dim}
    widths["task.state_gains"] = StateInput(saved.config, saved.features).width
    if saved.config.has_default_encoder:
        widths |= {f"cameras.{n}.task_gains": hidden_width(saved.config) for n in range(len(saved.features.cameras))}
    grown = {}
    for name, width in widths.items():
        known = saved.weights.get(name, torch.zeros(1, width))
        grown[name] = torch.cat([known, known[:1].expand(max(0, 1 + len(saved.features.tasks) - len(known)), -1)])
    return replace(saved, weights=saved.weights | grown)


def load_model(name: str | Path, force: bool = False, **changes: Any) -> VQBeT:
    """A saved policy's model in evaluation mode, with those of `changes` to its settings that are not None."""
    saved = load_policy(name)
    if saved.trained == "tokenizer" and not force:
        raise UsageError(
            f"{name} was saved before its transformer's first update, so its actions are random. Use a later "
            "checkpoint, or continue training with --resume=true."
        )
    saved.config = replace(saved.config, **{setting: value for setting, value in changes.items() if value is not None})
    saved.config.validate()
    return restore(saved).eval()
