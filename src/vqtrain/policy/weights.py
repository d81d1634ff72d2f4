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
from vqtrain.config.policy import PolicyConfig
from vqtrain.errors import UsageError
from vqtrain.formats.lookup import load_policy
from vqtrain.formats.native import SavedPolicy, read_tensors
from vqtrain.policy import trunk
from vqtrain.policy.backbones import make_backbone
from vqtrain.policy.frozen import FrozenEncoder, hidden_width
from vqtrain.policy.memory import Memory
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
    if "memory.keys" in saved.weights:
        model.memory = Memory(*saved.weights["memory.keys"].shape)
    load_weights(model, saved.weights, "The saved weights")
    return model


def with_tasks_added(saved: SavedPolicy) -> SavedPolicy:
    """With a vector for each of its features' tasks. A new task starts as none does."""
    widths = {"task.vectors": saved.config.gpt_input_dim}
    if saved.config.is_frozen:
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
            "checkpoint, or go on training with --resume=true."
        )
    saved.config = replace(saved.config, **{setting: value for setting, value in changes.items() if value is not None})
    saved.config.validate()
    return restore(saved).eval()


def _pretrained_source(config: PolicyConfig, asked: str) -> str:
    if asked == "auto":
        return trunk.HUB_ID if config.is_frozen else f"timm/{config.vision_backbone}.a1_in1k"
    if match := re.fullmatch(r"ResNet(\d+)_Weights\.(?:IMAGENET1K_V([12])|DEFAULT)", asked):
        second = match[2] == "2" or (not match[2] and match[1] == "50")
        return f"timm/resnet{match[1]}.{'tv2' if second else 'tv'}_in1k"
    return asked


def _load_resnet(resnet: nn.Module, weights: dict[str, Tensor]) -> None:
    own = resnet.state_dict()
    if extra := [name for name in weights if name.startswith("layer") and name not in own]:
        raise UsageError(f"They are for a deeper network: they have {extra[0]}.")
    load_weights(resnet, {name: n for name, n in own.items() if name.endswith("num_batches_tracked")} | weights, "They")


def load_pretrained_backbones(model: VQBeT) -> None:
    config = model.config
    if config.is_frozen and model.cameras and not config.pretrained_backbone_weights:
        raise UsageError("A frozen network needs pretrained weights. To do without, drop --policy.vision_backbone.")
    if not (config.pretrained_backbone_weights and model.cameras and config.takes_pretrained_weights):
        return
    source = _pretrained_source(config, config.pretrained_backbone_weights)
    try:
        path = Path(os.path.expanduser(source))
        if not os.path.exists(path) and hub.is_hub_id(source) and path.suffix != ".safetensors":
            path = hub.download_model(source, [WEIGHTS])
        weights = read_tensors(path / WEIGHTS if os.path.isdir(path) else path)
        for encoder in model.cameras:
            if isinstance(encoder, FrozenEncoder):
                with torch.device("meta"):
                    resnet = make_backbone(replace(config, vision_backbone="resnet18", use_group_norm=False))
                _load_resnet(resnet.to_empty(device="cpu"), weights)
                encoder.trunk.copy_from(resnet)
            else:
                _load_resnet(encoder.get_submodule("backbone"), weights)
    except UsageError as error:
        raise UsageError(
            f"The pretrained weights {source} cannot be had. {error} "
            "To train without them, pass --policy.pretrained_backbone_weights=null."
        ) from error
