"""LeRobot's VQ-BeT folders, in the forms of 2024, 2025 and today. The only place that knows its weight names."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vqtrain.checkpoints import CONFIG, WEIGHTS
from vqtrain.config.features import Camera, Features, Vector
from vqtrain.config.lerobot_flags import LEROBOT_MODEL
from vqtrain.config.parsing import saved_policy_config
from vqtrain.config.policy import LAUNCH_FIELDS, PolicyConfig
from vqtrain.config.schema import flags_of, under
from vqtrain.errors import UsageError, first_line
from vqtrain.files import inside, read_json
from vqtrain.policy_io.native import SavedPolicy, read_tensors

Weights = dict[str, Tensor]

VQVAE = "action_head.vqvae_model"
CODEBOOK_BUFFERS = {"codebooks": "embed", "running_sums": "embed_avg", "running_counts": "cluster_size"}
CODE_HEAD = "action_head.map_to_cbet_preds_bin.0"
SEQUENTIAL_CODE_HEADS = [f"action_head.map_to_cbet_preds_{which}_bin.0" for which in ("primary", "secondary")]

# Maps our name prefixes to LeRobot's. `#` stands for a block's number.
_PREFIXES = {
    "cameras.0.backbone.conv1": "rgb_encoder.backbone.0",
    "cameras.0.backbone.bn1": "rgb_encoder.backbone.1",
    **{f"cameras.0.backbone.layer{stage}": f"rgb_encoder.backbone.{stage + 3}" for stage in range(1, 5)},
    "cameras.0.keypoints": "rgb_encoder.pool.nets",
    "cameras.0.output": "rgb_encoder.out",
    "tokens.cameras.0": "rgb_feature_projector.0",
    "tokens.state": "state_projector.0",
    "transformer.input": "policy.transformer.wte",
    "transformer.positions": "policy.transformer.wpe.weight",
    "transformer.norm": "policy.transformer.ln_f",
    "transformer.output": "policy.lm_head",
    "transformer.blocks.#.attention_norm": "policy.transformer.h.#.ln_1",
    "transformer.blocks.#.qkv": "policy.transformer.h.#.attn.c_attn",
    "transformer.blocks.#.attention_output": "policy.transformer.h.#.attn.c_proj",
    "transformer.blocks.#.mlp_norm": "policy.transformer.h.#.ln_2",
    "transformer.blocks.#.mlp_input": "policy.transformer.h.#.mlp.0",
    "transformer.blocks.#.mlp_output": "policy.transformer.h.#.mlp.2",
    "code_head.layers.0": SEQUENTIAL_CODE_HEADS[0],
    "code_head.layers.1": SEQUENTIAL_CODE_HEADS[1],
    "offset_head.linear": "action_head.map_to_cbet_preds_offset.0",
    "tokenizer.encoder": f"{VQVAE}.encoder",
    "tokenizer.decoder": f"{VQVAE}.decoder",
}
# Settings that old configs lack.
_OPTIMIZER_DEFAULTS = {"optimizer_lr": 1e-4, "optimizer_betas": (0.95, 0.999), "optimizer_weight_decay": 1e-6}


def _renamed(weights: Weights, n_blocks: int) -> Weights:
    """The weights that differ in name alone, under our names."""
    result: Weights = {}
    for prefixes in _PREFIXES.items():
        for block in range(n_blocks if "#" in prefixes[0] else 1):
            new, old = (prefix.replace("#", str(block)) for prefix in prefixes)
            result |= {new + name[len(old) :]: w for name, w in weights.items() if f"{name}.".startswith(f"{old}.")}
    return result


def is_vqbet(content: dict[str, Any]) -> bool:
    return content.get("type") == "vqbet" or ("type" not in content and "vqvae_n_embed" in content)


def read_policy(folder: Path, content: dict[str, Any]) -> SavedPolicy:
    stored = read_tensors(inside(folder, WEIGHTS))
    try:
        shapes, scalings = _features(content)
        settings = under("policy", LEROBOT_MODEL) | _OPTIMIZER_DEFAULTS
        settings |= {n: v for n, v in content.items() if n in flags_of(PolicyConfig) and n not in LAUNCH_FIELDS}
        settings |= {"normalization_mapping": scalings}
        config = saved_policy_config(settings, folder / CONFIG)
        camera, (_, height, width) = shapes["VISUAL"]
        state, (state_width,) = shapes["STATE"]
        action, (action_width,) = shapes["ACTION"]
        config = replace(config, image_size=max(height, width))  # LeRobot never resizes.
        features = Features(
            states=[Vector.unnamed(state, state_width)],
            cameras=[Camera.sized_for(camera, (height, width), config)],
            actions=[Vector.unnamed(action, action_width)],
            anchors=[None] * action_width,
            fps=None,
        )
        theirs = {name.removeprefix("vqbet."): weight for name, weight in stored.items()}
        weights = _network_weights(theirs, config) | _scaling_weights(_statistics(folder, stored), config, features)
        return SavedPolicy(config, features, weights, "policy" if theirs[f"{VQVAE}.discretized"] else "nothing")
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UsageError(f"{folder} is not a complete LeRobot VQ-BeT policy: {problem}.") from error


def _feature_kind(key: str, shape: list[int]) -> str:
    if key == "action":
        return "ACTION"
    return "VISUAL" if len(shape) == 3 else "STATE"


def _features(content: dict[str, Any]) -> tuple[dict[str, tuple[str, list[int]]], dict[str, str]]:
    """The key and shape of each kind of feature, and how each kind is scaled."""
    if "input_shapes" in content:
        shapes = content["input_shapes"] | content["output_shapes"]
        modes = content["input_normalization_modes"] | content["output_normalization_modes"]
        kinds = {key: _feature_kind(key, shapes[key]) for key in shapes}
        scalings = {kinds[key]: mode.upper() for key, mode in modes.items() if key in kinds}
    else:
        tables = content["input_features"] | content["output_features"]
        shapes = {key: table["shape"] for key, table in tables.items()}
        kinds = {key: table["type"] for key, table in tables.items()}
        scalings = content["normalization_mapping"]
    # LeRobot's model reads only this state, whatever else its dataset had.
    used = {kind: (key, shapes[key]) for key, kind in kinds.items() if kind != "STATE" or key == "observation.state"}
    return used, {kind: scalings.get(kind, "IDENTITY") for kind in ("VISUAL", "STATE", "ACTION")}


def _network_weights(theirs: Weights, config: PolicyConfig) -> Weights:
    weights = _renamed(theirs, config.gpt_n_layer)
    weights["tokens.query"] = theirs["action_token"].flatten()
    for ours, name in CODEBOOK_BUFFERS.items():
        layers = [theirs[f"{VQVAE}.vq_layer.layers.{layer}._codebook.{name}"] for layer in range(2)]
        weights[f"tokenizer.quantizer.{ours}"] = torch.cat(layers)
    if not config.sequentially_select:
        for kind in ("weight", "bias"):
            for layer, half in enumerate(theirs[f"{CODE_HEAD}.{kind}"].chunk(2)):
                weights[f"code_head.layers.{layer}.{kind}"] = half
    return weights


def _statistics(folder: Path, stored: Weights) -> Weights:
    """Statistics keyed `<feature with _ for .>.<name>`, from the weights in old folders, else from the processor."""
    old = {match[1]: w for name, w in stored.items() if (match := re.fullmatch(r"\w*normalize_\w+\.buffer_(.+)", name))}
    if old:
        return old
    steps = read_json(inside(folder, "policy_preprocessor.json"))["steps"]
    files = {step.get("registry_name"): step.get("state_file") for step in steps}
    statistics = read_tensors(inside(folder, files["normalizer_processor"]))
    return {key.replace(".", "_", key.count(".") - 1): value for key, value in statistics.items()}


def _scaling_weights(statistics: Weights, config: PolicyConfig, features: Features) -> Weights:
    def get(key: str, name: str) -> Tensor:
        return statistics[f"{key.replace('.', '_')}.{name}"].flatten().float()

    def origin_and_spread(key: str, scaling: str, width: int) -> tuple[Tensor, Tensor]:
        if scaling == "MIN_MAX":
            return get(key, "min"), (get(key, "max") - get(key, "min")) / 2
        if scaling == "MEAN_STD":
            return get(key, "mean"), get(key, "std")
        return torch.zeros(width), torch.ones(width)

    scalings = config.normalization_mapping
    state = features.states[0]
    action = features.actions[0]
    pairs = {
        ("state.scaler.origin", "state.scaler.spread"): origin_and_spread(state.key, scalings.STATE, state.width),
        ("targets.scaler.origin", "targets.scaler.spread"): origin_and_spread(
            action.key, scalings.ACTION, action.width
        ),
        ("cameras.0.pixel_mean", "cameras.0.pixel_std"): origin_and_spread(features.cameras[0].key, scalings.VISUAL, 3),
    }
    weights = {name: value for names, values in pairs.items() for name, value in zip(names, values, strict=True)}
    has_range = f"{action.key}.min" in statistics
    weights["targets.lowest"] = get(action.key, "min") if has_range else torch.full((action.width,), -torch.inf)
    weights["targets.highest"] = get(action.key, "max") if has_range else torch.full((action.width,), torch.inf)
    return weights
