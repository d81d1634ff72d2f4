"""Putting stored weights into a model."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vqtrain import hub
from vqtrain.checkpoints import WEIGHTS
from vqtrain.errors import UsageError
from vqtrain.formats.lookup import load_policy
from vqtrain.formats.native import SavedPolicy, read_tensors
from vqtrain.policy.model import VQBeT


def load_weights(module: nn.Module, weights: dict[str, Tensor], origin: str) -> None:
    """Copy in place, so that every parameter and buffer keeps its identity and device."""
    expected = module.state_dict()
    for name, tensor in expected.items():
        if name not in weights or weights[name].shape != tensor.shape:
            found = f"has shape {list(weights[name].shape)}" if name in weights else "is missing"
            raise UsageError(f"{origin} do not fit the model: {name} {found}, where {list(tensor.shape)} is needed.")
    module.load_state_dict({name: weights[name] for name in expected})


def restore(saved: SavedPolicy) -> VQBeT:
    # Initial weights are drawn and thrown away; the caller's random numbers should not notice.
    with torch.random.fork_rng(devices=[]):
        model = VQBeT(saved.config, saved.features)
    load_weights(model, saved.weights, "The saved weights")
    return model


def with_tasks_added(saved: SavedPolicy) -> SavedPolicy:
    """With a vector for each of its features' tasks. A new task starts as none does."""
    known = saved.weights.get("task.vectors", torch.zeros(1, saved.config.gpt_input_dim))
    added = known[:1].expand(max(0, 1 + len(saved.features.tasks) - len(known)), -1)
    return replace(saved, weights=saved.weights | {"task.vectors": torch.cat([known, added])})


def load_model(name: str | Path, **changes: Any) -> VQBeT:
    """A saved policy's model in evaluation mode, with those of `changes` to its settings that are not None."""
    saved = load_policy(name)
    if changes.get("limit_speed") and not saved.features.demonstrated:
        raise UsageError(f"{name} does not know its demonstrations' speed. Drop limit_speed, or fine-tune it first.")
    saved.config = replace(saved.config, **{setting: value for setting, value in changes.items() if value is not None})
    saved.config.validate()
    return restore(saved).eval()


def load_pretrained_backbones(model: VQBeT) -> None:
    config, source = model.config, model.config.pretrained_backbone_weights
    if not (source and model.cameras and config.takes_pretrained_weights):
        return
    if source == "auto":
        source = f"timm/{config.vision_backbone}.a1_in1k"
    elif match := re.fullmatch(r"ResNet(\d+)_Weights\.(?:IMAGENET1K_V([12])|DEFAULT)", source):
        second = match[2] == "2" or (not match[2] and match[1] == "50")
        source = f"timm/resnet{match[1]}.{'tv2' if second else 'tv'}_in1k"
    try:
        path = Path(os.path.expanduser(source))
        if not os.path.exists(path) and hub.is_hub_id(source) and path.suffix != ".safetensors":
            path = hub.download_model(source, [WEIGHTS])
        weights = read_tensors(path / WEIGHTS if os.path.isdir(path) else path)
        for encoder in model.cameras:
            backbone = encoder.get_submodule("backbone")
            counters = {name: n for name, n in backbone.state_dict().items() if name.endswith("num_batches_tracked")}
            if extra := [name for name in weights if name.startswith("layer") and name not in backbone.state_dict()]:
                raise UsageError(f"They are for a deeper network than {config.vision_backbone}: they have {extra[0]}.")
            load_weights(backbone, counters | weights, "They")
    except UsageError as error:
        raise UsageError(
            f"The pretrained weights {source} cannot be had. {error} "
            "To train without them, pass --policy.pretrained_backbone_weights=null."
        ) from error
