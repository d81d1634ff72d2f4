"""Finding a ResNet's pretrained weights, and checking that weights fit."""

import os
import re
from pathlib import Path

from torch import Tensor, nn

from vqtrain import hub
from vqtrain.checkpoints import WEIGHTS
from vqtrain.config.policy import PolicyConfig
from vqtrain.errors import UsageError
from vqtrain.policy import frozen_backbone
from vqtrain.policy_io.native import read_tensors


def load_weights(module: nn.Module, weights: dict[str, Tensor], origin: str) -> None:
    """Copy in place, so that every parameter and buffer keeps its identity and device."""
    expected = module.state_dict()
    for name, tensor in expected.items():
        if name not in weights or weights[name].shape != tensor.shape:
            found = f"has shape {list(weights[name].shape)}" if name in weights else "is missing"
            raise UsageError(f"{origin} do not fit the model: {name} {found}, where {list(tensor.shape)} is needed.")
    module.load_state_dict({name: weights[name] for name in expected})


def _pretrained_source(config: PolicyConfig, asked: str) -> str:
    if asked == "auto":
        return frozen_backbone.HUB_ID if config.has_default_encoder else f"timm/{config.vision_backbone}.a1_in1k"
    if match := re.fullmatch(r"ResNet(\d+)_Weights\.(?:IMAGENET1K_V([12])|DEFAULT)", asked):
        second = match[2] == "2" or (not match[2] and match[1] == "50")
        return f"timm/resnet{match[1]}.{'tv2' if second else 'tv'}_in1k"
    return asked


def load_resnet(resnet: nn.Module, config: PolicyConfig) -> None:
    source = _pretrained_source(config, config.pretrained_backbone_weights or "auto")
    expected = resnet.state_dict()
    try:
        path = Path(os.path.expanduser(source))
        if not os.path.exists(path) and hub.is_hub_id(source) and path.suffix != ".safetensors":
            path = hub.download_file(source, WEIGHTS)
        weights = read_tensors(path / WEIGHTS if os.path.isdir(path) else path)
        if extra := [name for name in weights if name.startswith("layer") and name not in expected]:
            raise UsageError(f"They are for a deeper network: they have {extra[0]}.")
        counters = {name: count for name, count in expected.items() if name.endswith("num_batches_tracked")}
        load_weights(resnet, counters | weights, "They")
    except UsageError as error:
        raise UsageError(
            f"The pretrained weights {source} cannot be loaded. {error} "
            "To train without them, pass --policy.pretrained_backbone_weights=null."
        ) from error
